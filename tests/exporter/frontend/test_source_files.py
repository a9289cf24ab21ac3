"""An artifact names source files by relative paths, and is the same wherever the model is kept."""

import os
import subprocess
import sys

import pytest
import torch

import exporter
from exporter.backend import compile_graph
from exporter.frontend.source_files import portable_name
from tests.paths import ROOT

TARGETS = ("stablehlo", "onnx", "linalg", "tosa", "tpu-top")
PROJECT = {
    "blocks/gate.py": """
import torch

SCALE, SHIFT = torch.full([4], 2.0), torch.ones(4)

def gate(x):
    if x.shape[0] == 1:  # Gives a notice and a symbol's note, which both name a line.
        raise ValueError("one row is too few")
    return x.sigmoid() * SCALE + SHIFT
""",
    "model.py": """
import collections
import torch
from blocks.gate import gate

Result = collections.namedtuple("Result", "scores total")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        scores = self.second(gate(self.first(x)))
        return Result(scores, scores.sum(0))

model = Net().eval()
example_inputs, example_labels = (torch.randn(3, 4),), torch.randn(3, 2)
optimizer = torch.optim.Adam(model.parameters())

def loss_fn(output, labels):
    return (output.scores - labels).square().mean()
""",
}
EXPORT_ALL = f"""
import sys
from exporter.cli import main

model, out = sys.argv[1:]
variants = {{target: ["--target", target] for target in {TARGETS}}}
variants["gradients"] = ["--gradients", "--dynamic", "x:0=batch"]
variants["train"] = ["--train", "--target", "onnx"]
for name, flags in variants.items():
    assert main([model, "--no-check", "-o", f"{{out}}/{{name}}", *flags]) == 0
"""


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_the_bytes_depend_on_neither_the_folder_nor_the_hash_seed(tmp_path):
    runs = []
    for seed, name in enumerate(["client-a", "deeper/client_b"], 1):
        folder, out = tmp_path / name, tmp_path / f"out{seed}"
        for file, source in PROJECT.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(source)
        model, cwd = ("model.py", folder) if seed == 1 else (folder / "model.py", tmp_path)
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-c", EXPORT_ALL, model, out], cwd=cwd, env=environment, check=True)
        runs.append(contents(out))
    assert runs[0] == runs[1]
    assert {name.partition("/")[0] for name in runs[0]} == {*TARGETS, "gradients", "train"}
    for name, data in runs[0].items():
        for private in (tmp_path, ROOT, sys.prefix, "site-packages"):
            assert os.fsencode(private) not in data, name
    assert b'"blocks/gate.py":9' in runs[0]["stablehlo/model.mlir"]
    assert b"blocks/gate.py:8" in runs[0]["gradients/manifest.json"]


@pytest.mark.parametrize(
    ("file", "module", "expected"),
    [
        ("project/model.py", "__main__", "model.py"),
        ("project/net/layers.py", "", "net/layers.py"),
        ("project/net/__init__.py", "net", "net/__init__.py"),
        ("project/plain/layers.py", "plain.layers", "plain/layers.py"),
        ("project/plain/layers.py", "__model_file__.plain.layers", "plain/layers.py"),
        ("project/plain/layers.py", "renamed.layers", "layers.py"),
        ("venv/lib/site-packages/vendor/models/net.py", "", "vendor/models/net.py"),
        ("ipykernel_4711/2837465.py", "__main__", "2837465.py"),
    ],
)
def test_a_file_is_named_from_its_import_root(tmp_path, file, module, expected):
    (tmp_path / "project/net").mkdir(parents=True)
    (tmp_path / "project/net/__init__.py").touch()
    assert portable_name(str(tmp_path / file), module) == expected


def test_code_without_a_file_keeps_its_label_without_folders():
    assert portable_name("<string>") == "<string>"
    assert portable_name("<doctest /home/me/guide.rst[0]>") == "<doctest guide.rst[0]>"
    assert portable_name("<generated>/model.py") == "<generated>/model.py"


def test_a_layer_of_torch_is_named_from_its_package():
    assert '"torch/nn/modules/linear.py"' in exporter.export(torch.nn.Linear(2, 2), (torch.ones(2),)).text


def test_an_error_still_quotes_the_line():
    def model(x):
        return x if x.sum() > 0 else (x, x)

    with pytest.raises(exporter.UnsupportedError, match=r"test_source_files.py:\d+\n +return x if x.sum"):
        exporter.export(model, (torch.ones(2),))


def test_a_saved_exported_program_leaks_no_path(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    torch.export.save(torch.export.export(Net(), (torch.ones(2),)), tmp_path / "net.pt2")
    exporter.export(torch.export.load(tmp_path / "net.pt2"), (torch.ones(2),)).save(tmp_path / "out")
    files = contents(tmp_path / "out")
    assert b"stablehlo.sine" in files["model.mlir"]
    assert not any(os.fsencode(ROOT) in data for data in files.values())


def test_the_compile_backend_dumps_no_path(tmp_path):
    torch.compiler.reset()
    run = torch.compile(
        lambda x: x.sin(), backend=compile_graph, options={"target": "onnx", "dump": tmp_path}
    )
    run(torch.ones(2))
    files = contents(tmp_path / "0000-forward")
    assert all(b"test_source_files.py" in files[name] for name in ("fx_graph.py", "model.onnx"))
    assert not any(os.fsencode(ROOT) in data for data in files.values())
