"""Trained state is not replaced unasked, and a program keeps its weights whatever happens to their source."""

import shutil
import types

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from torch import nn

import exporter
from exporter.cli import main
from tests.paths import ROOT

X, LABELS = torch.ones(1, 4), torch.tensor([0])
MODEL_FILE = """import torch
model, loss_fn = torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss()
example_inputs, example_labels = (torch.ones(1, 4),), torch.tensor([0])
optimizer = torch.optim.Adam(model.parameters())
"""


def fresh(optimizer=torch.optim.Adam, **settings):
    model = nn.Linear(4, 2)
    chosen = optimizer(model.parameters(), lr=0.1, **settings)
    return exporter.export_train_step(model, nn.CrossEntropyLoss(), chosen, (X,), LABELS, target="onnx")


def weight_in(folder):
    return exporter.load(folder).artifact.weights["weight"].tolist()


def test_the_command_replaces_a_checkpoint_only_when_told_to(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODEL_FILE)
    command = ["m.py", "--train", "-t", "onnx", "-o", "run", "--no-check"]
    assert main(command) == main([*command, "--seed", "1"]) == 0
    step = exporter.load("run").compile()
    for _ in range(3):
        step(X, LABELS)
        step.save("run")
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert exporter.load("run").compile().state["optimizer.weight.step"] == 3
    assert main([*command, "--overwrite"]) == 0
    assert exporter.load("run").compile().state["optimizer.weight.step"] == 0


def test_a_step_that_has_not_trained_is_a_fresh_export_too(tmp_path):
    program = fresh(torch.optim.SGD)
    step = program.compile()
    step(X, LABELS)
    step.save(tmp_path)
    trained = weight_in(tmp_path)
    for source in (program, program.compile()):
        with pytest.raises(exporter.ArtifactError, match="holds a training checkpoint"):
            source.save(tmp_path)
    exporter.load(tmp_path).save(tmp_path)
    assert weight_in(tmp_path) == trained
    program.compile().save(tmp_path, overwrite=True)
    assert weight_in(tmp_path) == program.artifact.weights["weight"].tolist() != trained


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.Adagrad, {"initial_accumulator_value": 1.0}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {}),
    ],
)
def test_weights_that_another_program_wrote_are_judged_by_their_values(tmp_path, optimizer, settings):
    def save_unmarked(step):
        safetensors.numpy.save_file(step.state.arrays(), tmp_path / "weights.safetensors")

    program = fresh(optimizer, **settings)
    program.save(tmp_path)
    step = program.compile()
    save_unmarked(step)
    # Without optimizer state, only the same values show that nothing was learned.
    (fresh(optimizer, **settings) if settings else program).save(tmp_path)
    step(X, LABELS)
    save_unmarked(step)
    with pytest.raises(exporter.ArtifactError, match="holds a training checkpoint"):
        program.save(tmp_path)
    assert weight_in(tmp_path) == step.state["weight"].tolist()


def test_a_checkpoint_of_the_release_is_protected(tmp_path):
    shutil.copytree(ROOT / "tests/exporter/artifact/released/checkpoint", tmp_path, dirs_exist_ok=True)
    with pytest.raises(exporter.ArtifactError, match="holds a training checkpoint"):
        fresh().save(tmp_path)


def filled(value):
    model = nn.Linear(256, 256, bias=False).eval()
    model.weight.data.fill_(value)
    return model


def reading_at_each_call(folder, options):
    def run(arrays):
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        return session.run(None, {"input": arrays[0]})

    return run


RUNTIMES = [
    ("stablehlo", "xla"),
    ("onnx", "onnxruntime"),
    ("onnx", "onnx-reference"),
    ("onnx", types.SimpleNamespace(compile=reading_at_each_call)),
]
ONES = torch.ones(1, 256)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("exporter.compiler.weights._LARGEST_COPY_BYTES", 0)
    monkeypatch.setattr("exporter.runtimes.onnxruntime._LARGEST_COPIED_BYTES", 0)


@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_writing_over_the_files_changes_no_loaded_program(tmp_path, as_if_large, target, runtime):
    for value in (1, 2):
        exporter.export(filled(value), (ONES,), target=target).save(tmp_path / str(value))
    program = exporter.load(tmp_path / "1")
    early = program.compile(runtime)
    for file in (tmp_path / "2").iterdir():
        shutil.copyfile(file, tmp_path / "1" / file.name)
    late = program.compile(runtime)
    assert early(ONES).unique().item() == late(ONES).unique().item() == 256
    for file in (tmp_path / "1").iterdir():
        file.write_bytes(b"")
    assert early(ONES).unique().item() == program.compile(runtime)(ONES).unique().item() == 256


@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_a_compiled_program_does_not_follow_a_large_model(as_if_large, target, runtime):
    model = filled(1)
    run = exporter.export(model, (ONES,), target=target).compile(runtime)
    model.load_state_dict(filled(3).state_dict())
    assert run(ONES).unique().item() == 256


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.neg_(),
        lambda weight: np.put(weight.detach().numpy(), 999, 2),
        lambda weight: weight.share_memory_(),
    ],
)
def test_a_change_that_pytorch_does_not_count_is_refused(tmp_path, as_if_large, change):
    model = filled(1)
    program = exporter.export(model, (ONES,), target="onnx")
    change(model.weight)
    for use in (program.compile, lambda: program.save(tmp_path / "late")):
        with pytest.raises(exporter.UsageError, match="weight was changed"):
            use()
    assert not list(tmp_path.iterdir())


def test_weights_that_were_swapped_out_and_back_are_the_exported_ones(as_if_large):
    model = filled(1)
    program = exporter.export(model, (ONES,), target="onnx")
    for value in (2, 1):
        model.load_state_dict(filled(value).state_dict())
    assert program.compile()(ONES).unique().item() == 256
