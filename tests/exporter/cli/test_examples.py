import shlex
import sys

import pytest

from exporter.frontend.modelfile import load_model_file

TINY_TRANSFORMER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
TINY = {
    "microsoft/resnet-50": ("resnet", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "google/vit-base-patch16-224": ("vit", TINY_TRANSFORMER | {"patch_size": 112}),
    "google-bert/bert-base-uncased": ("bert", TINY_TRANSFORMER | {"vocab_size": 50}),
    "distilbert/distilgpt2": ("gpt2", {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 50}),
}


@pytest.mark.parametrize(
    "command",
    [
        "mlp.py -o -",
        "transformer.py --target onnx",
        "convnet.py --input 2x3x32x32:f32 --eval --target onnx",
        "gated_unit.py --gradients",
    ],
)
def test_an_example_passes(cli, examples, command):
    file, *options = command.split()
    run = cli(examples / file, *options)
    assert run.code == 0 and "check passed" in run.out + run.err, run.err


def test_the_vendor_example_passes_in_both_forms(cli, examples, monkeypatch, tmp_path):
    monkeypatch.chdir(examples)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = f"{shlex.quote(sys.executable)} vendor_runtime.py {{module}} {{inputs}} {{outputs}}"
    for options in (["--runtime", "vendor_runtime:runtime"], ["--runtime-command", command]):
        assert cli("mlp.py", "--target", "onnx", "-o", tmp_path / "a b", *options).code == 0


@pytest.fixture
def tiny_models_in_place_of_downloads(monkeypatch):
    from transformers import AutoConfig, AutoModel

    def tiny(auto_class, name):
        kind, sizes = TINY[name]
        return auto_class.from_config(AutoConfig.for_model(kind, **sizes)).eval()

    monkeypatch.setattr(AutoModel.__base__, "from_pretrained", classmethod(tiny))


@pytest.mark.parametrize("name", ["resnet50", "vit", "bert", "distilgpt2"])
def test_a_hugging_face_example_passes(cli, examples, tiny_models_in_place_of_downloads, name):
    run = cli(examples / "huggingface" / f"{name}.py", "--target", "onnx")
    assert run.code == 0, run.out + run.err


def test_the_dynamic_hugging_face_example_has_three_sizes(examples, tiny_models_in_place_of_downloads):
    file = load_model_file(examples / "huggingface" / "distilgpt2_dynamic.py")
    shapes = [file.model(**inputs).logits.shape[:2] for inputs in (file.kwargs, *file.other_inputs)]
    assert shapes == [(2, 32), (1, 7), (3, 50)] and file.dynamic_shapes["input_ids"].keys() == {0, 1}
