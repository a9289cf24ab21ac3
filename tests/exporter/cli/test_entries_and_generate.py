"""The commands on several entries, and `export-mlir generate`."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from scipy.io import wavfile

import exporter
from conformance.suites.models.build import build
from exporter.cli import main
from exporter.execution.generation.speech import features_of

ENTRIES = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
    def add(self, x):
        self.total += x
    def read(self, x):
        return (self.total * x).erf()
model = Model().eval()
example_entries = {"add": (torch.ones(3),), "read": (torch.full((3,), 0.5),)}
"""
TEMPLATE = """\
{% for message in messages %}
{% generation %}{{ bos_token }} w{{ message.role | length }} {{ message.content }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %} w9{% endif %}"""


def test_export_and_run_a_series(cli, model_file):
    exported = cli(model_file(ENTRIES), "-o", "a", "--json")
    assert exported.code == 0 and list(exported.json["entries"]) == ["add", "read"]
    assert {row["call"] for row in exported.json["check"]["rows"]} == {0, 1, 2, 3}
    np.save("x.npy", np.full(3, 0.5, "float32"))
    run = cli(
        "run", "a", "--entry", "add=x.npy", "--entry", "add", "--entry", "read", "--inputs", "x.npy", "--json"
    )
    assert run.json["outputs"][0]["values"] == pytest.approx([torch.tensor(0.5).erf().item()] * 3)
    assert "choose one with --entry" in cli("run", "a", "--inputs", "x.npy").err
    assert "its entries are add, read" in cli("run", "a", "--entry", "other").err


def test_trace_and_inspect_go_through_the_entries(cli, model_file, tmp_path):
    traced = cli("trace", model_file(ENTRIES), "--json")
    assert traced.code == 0 and list(traced.json["entries"]) == ["add", "read"]
    assert "0.5204" in json.dumps(traced.json["entries"]["read"]["nodes"])  # erf(0.5), after `add`.
    assert cli("inspect", "model.py", "-t", "onnx", "--html", "g.html").code == 0
    assert sorted(path.name for path in tmp_path.glob("*.html")) == ["g.add.html", "g.read.html"]
    assert list(cli("inspect", "model.py", "--entry", "read", "-t", "onnx", "--json").json["entries"]) == [
        "read"
    ]
    assert "leave out --gradients" in cli("model.py", "--gradients").err


@functools.cache
def tokenizer():
    words = {
        word: at for at, word in enumerate(["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(92)), "\x1b[2J"])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **specials)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("generator"), build("llama")[0]
    model.save_pretrained(folder / "hub")
    tokenizer().save_pretrained(folder / "hub")
    assert main([f"hf:{folder}/hub", "--generate", "-t", "onnx", "--steps", "2", "-o", f"{folder}/a"]) == 0
    return model, folder


def continuation(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def test_generate_streams_text_without_torch(saved):
    model, folder = saved
    script = (
        "import sys; from exporter.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "generate", str(folder / "a"), "-", "-n", "6"]
    printed = subprocess.run(command, input=b"w4 w7\r\n", capture_output=True, check=True).stdout.decode()
    assert printed == f" {tokenizer().decode(continuation(model, [7, 10], 6), skip_special_tokens=True)}\n"


def test_the_chat_template_is_applied_as_transformers_applies_it(cli, saved):
    model, folder = saved
    messages = [{"role": "system", "content": "w1"}, {"role": "user", "content": "w2 {{ w3"}]
    ids = tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    run = cli("generate", folder / "a", "w2 {{ w3", "--system", "w1", "-n", "5", "--json")
    assert run.json["tokens"] == continuation(model, ids, 5)


def test_generate_samples_fills_the_cache_and_escapes_controls(cli, saved):
    draws = [
        cli("generate", saved[1] / "a", "w4", "--seed", seed, "--set", "eos_token_id=null")
        for seed in (1, 1, 2)
    ]
    assert draws[0].out == draws[1].out != draws[2].out and "max_length of 32" in draws[0].err
    assert (
        cli("generate", saved[1] / "a", "w4", "-n", "1", "--set", "forced_eos_token_id=95").out
        == " \\x1b[2J\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["w4 " * 40], "the prompt has 40 tokens"),
        (["w4", "--set", "num_beams=4"], "does not implement num_beams"),
        (["w4", "--language", "de"], "does not implement language"),
        (["w4", "--greedy", "--top-k", "3"], "--greedy draws nothing"),
        (["w4", "--set", "top_k"], "KEY=JSON"),
    ],
)
def test_generate_refuses(cli, saved, words, message):
    run = cli("generate", saved[1] / "a", *words)
    assert run.code == 2 and message in run.err


def test_a_generator_can_be_traced_and_inspected(cli, saved):
    flags = [f"hf:{saved[1]}/hub", "--generate", "-t", "onnx", "--json"]
    assert cli("trace", *flags, "--entry", "decode").json["entries"]["decode"]["divergence"] is None
    assert list(cli("inspect", *flags).json["entries"]) == ["prefill", "decode"]


@pytest.mark.parametrize("stored", ["int16", "float32", "stereo"])
def test_a_recording_gives_the_features_of_transformers(stored, tmp_path):
    extractor = transformers.WhisperFeatureExtractor(16, sampling_rate=3840, chunk_length=1)
    processor = type("Processor", (), {"tokenizer": tokenizer(), "feature_extractor": extractor})
    program = exporter.export_generator(build("whisper")[0], chunk=1, tokenizer=processor, target="onnx")
    samples = np.random.default_rng(0).integers(-9000, 9000, 3000, np.int16)
    sound = (samples / 2**15).astype("float32")
    data = {"int16": samples, "float32": sound, "stereo": np.stack([samples] * 2, 1)}[stored]
    wavfile.write(file := tmp_path / "a.wav", 3840, data)
    expected = extractor(sound, sampling_rate=3840).input_features[0]
    np.testing.assert_allclose(features_of(file, program.artifact), expected, atol=1e-4)
    wavfile.write(file, 1000, data)
    with pytest.raises(exporter.UsageError, match=r"lasts 3\.0 s"):
        features_of(file, program.artifact)
