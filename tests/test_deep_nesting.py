"""Every way in for nested data refuses a depth that its readers could not recurse through."""

import functools
import json

import numpy as np
import pytest
import torch

import exporter
from conformance.expectations.files import load_expectations
from conformance.harness.matrix import read_matrix
from conformance.suites.corpus.replayer import CannotReplay, read_index
from exporter.artifact.input_files import inputs_from_files
from exporter.cli import main
from exporter.errors import ExportError

# The first parses, and is too deep only for the code that comes after the parser.
depths = pytest.mark.parametrize("depth", [300, 50_000])
X = torch.ones(2)


def nested(value, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


@pytest.fixture(scope="module")
def program():
    return exporter.export(lambda x, gain: x * gain, (X, 2), target="onnx", dynamic_shapes=[{0: "n"}, None])


@pytest.mark.parametrize(
    "lines",
    [
        "example_inputs = (deep(x),)",
        "example_inputs = (deep(x, lambda inner: {'a': inner}),)",
        "example_inputs = (deep(x, lambda inner: types.SimpleNamespace(a=inner)),)",
        "model = lambda x: deep(x)",
        "dynamic_shapes = deep('n')",
        "dynamic_shapes = [{0: deep('n')}]",
        "other_inputs = [(deep(x),)]",
        "model = torch.nn.Linear\nget_init_inputs = lambda: deep(1)",
    ],
)
def test_model_files(tmp_path, capsys, lines):
    (tmp_path / "model.py").write_text(
        "import functools, types, torch\n"
        "def deep(value, wrap=lambda inner: [inner]):\n"
        "    return functools.reduce(lambda inner, _: wrap(inner), range(5000), value)\n"
        f"x = torch.ones(2)\nmodel = lambda x: torch.ones(1)\nexample_inputs = (x,)\n{lines}"
    )
    assert main([str(tmp_path / "model.py"), "-t", "onnx", "-o", str(tmp_path / "out")]) == 2
    assert "Recursion" not in capsys.readouterr().err


def test_calls(program):
    run = program.compile()
    for arguments in [(nested(X, 5000), 2), (X, nested(2, 5000))]:
        with pytest.raises(ExportError, match="list"):
            run(*arguments)


def test_the_deepest_arguments_can_be_saved_and_loaded(tmp_path):
    exporter.export(lambda x: x, (nested(X, 64),), target="onnx").save(tmp_path)
    result = exporter.load(tmp_path).compile()(nested(X, 64))
    assert functools.reduce(lambda outer, _: outer[0], range(64), result).tolist() == [1, 1]


def write_manifest(program, folder, key, text):
    program.save(folder)
    data = json.loads((folder / "manifest.json").read_text()) | {key: "here"}
    (folder / "manifest.json").write_text(json.dumps(data).replace('"here"', text))


@depths
@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("results", lambda depth: '{"kind":"list","items":[[0,' * depth + '{"value":1}' + "]]}" * depth),
        ("guards", lambda depth: "[" + '["add",1,' * depth + '"n"' + "]" * (depth + 1)),
    ],
)
def test_manifests(program, tmp_path, key, text, depth):
    write_manifest(program, tmp_path, key, text(depth))
    with pytest.raises(ExportError, match="nested more than"):
        exporter.load(tmp_path)


def test_the_deepest_guard_can_be_evaluated_and_shown(program, tmp_path):
    write_manifest(program, tmp_path, "guards", '[["eq",0,' + '["add",1,' * 207 + '"n"' + "]" * 209)
    with pytest.raises(ExportError, match=r"1 \+ n"):
        exporter.load(tmp_path).compile()(X, 2)


@depths
def test_input_files(program, tmp_path, depth):
    lists = b"[" * depth + b"]" * depth
    header = b'{"x":{"dtype":"F32","shape":[0],"data_offsets":[0,0],"note":' + lists + b"}}"
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "x.npy").write_bytes(np.lib.format.magic(2, 0) + len(lists).to_bytes(4, "little") + lists)
    for path in tmp_path.iterdir():
        with pytest.raises(ExportError, match="cannot read"):
            inputs_from_files(program.manifest.signature, [str(path)])


@depths
@pytest.mark.parametrize(
    "line",
    [
        lambda depth: "a = " + "[" * depth + "]" * depth,
        lambda depth: "a = " + "{not = " * depth + "1" + "}" * depth,
        lambda depth: "when" + ".not" * depth + " = 1",
        lambda depth: "when = {a = 1.5, b" + ".not" * depth + " = 1}",
        lambda depth: "[when" + ".not" * depth + "]",
    ],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda path: load_expectations([path]),
        read_matrix,
        lambda path: exporter.export(torch.neg, (X,), target=str(path)),
    ],
    ids=["expectations", "matrix", "profile"],
)
def test_toml_files(tmp_path, read, line, depth):
    (tmp_path / "file.toml").write_text(f"version = 1\n{line(depth)}\n")
    with pytest.raises(ExportError, match="nested more than 100 deep"):
        read(tmp_path / "file.toml")


def test_corpora(tmp_path):
    (tmp_path / "corpus.json").write_text("[" * 50_000)
    with pytest.raises(CannotReplay, match="nested too deep"):
        read_index(tmp_path, [])
