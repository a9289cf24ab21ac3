import os
import sys
import traceback

import pytest
import safetensors.torch
import torch

from exporter.errors import ModelError, UsageError
from exporter.frontend.modelfile import load_model_file

NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self, gain=2):
        super().__init__()
        self.gain = gain
    def forward(self, x, shift=0):
        return x * self.gain + shift  # é
"""
ONE = "example_inputs = (torch.ones(1),)\n"


@pytest.fixture
def load(tmp_path):
    def load(source, name="", file="model.py", **options):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return load_model_file(f"{path}:{name}" if name else path, **options)

    return load


def result(file):
    with file.active():
        return file.model(*file.args, **file.kwargs).item()


@pytest.mark.parametrize(
    ("rest", "name", "expected"),
    [
        ("model = Net(3)\n" + ONE, "", 3),
        ("model = Net\n" + ONE, "", 2),
        ("model = torch.neg\n" + ONE, "", -1),
        ("def model(): return Net(4)\ndef example_inputs(): return [torch.ones(1), 1]", "", 5),
        ("def model(gain=6): return Net(gain)\nexample_inputs = torch.ones(1)", "", 6),
        ("def model(x): return x * 7\n" + ONE, "", 7),
        ("def model(*xs): return sum(xs)\n" + ONE, "", 1),
        ("def model(x=None): return x * 8\n" + ONE, "", 8),
        ("def model(): return torch.tensor(9)\nexample_inputs = ()", "", 9),
        ("from collections import UserDict\nexample_inputs = UserDict(shift=1, x=torch.ones(1))", "", 3),
        ("net = Net(5)\nact = torch.nn.ReLU()\n" + ONE, "", 5),
        ("act = torch.nn.ReLU()\n" + ONE, "", 2),
        ("model = Net(3)\nother = Net(4)\n" + ONE, "other", 4),
        ("model = Net(3)\n" + ONE, "Net", 2),
        ("def build(): return Net(6)\n" + ONE, "build", 6),
        (
            "class Model(Net): pass\nget_init_inputs = lambda: [7]\nget_inputs = lambda: [torch.ones(1)]",
            "",
            7,
        ),
        ("get_init_inputs = lambda: [[], {'gain': 8}]\nget_inputs = lambda: [torch.ones(1)]", "", 8),
        (ONE + "if __name__ == '__main__': raise SystemExit(1)", "", 2),
        (ONE + "import argparse; argparse.ArgumentParser().parse_args()", "", 2),
        (
            ONE + "import dataclasses\n@dataclasses.dataclass\nclass Config:\n  gain: 'int' = 3\n"
            "model = Net(Config().gain)",
            "",
            3,
        ),
    ],
)
def test_forms_of_a_model_file(load, rest, name, expected):
    assert result(load(NET + rest, name)) == expected


@pytest.mark.parametrize(
    "source",
    [
        (NET + ONE).replace("\n", "\r\n").encode("utf-8-sig"),
        (NET + ONE).replace("\n", "\r").encode(),
        (NET + ONE).replace("\n", "\r\n").encode("utf-16"),
        ("# coding: latin-1" + NET + ONE).encode("latin-1"),
        (NET + ONE).encode("cp1252"),
    ],
    ids=["bom-crlf", "cr", "utf-16", "declared", "undeclared-in-a-comment"],
)
def test_however_it_was_saved(load, source):
    assert result(load(source, "Net", file="mes modèles/réseau v1.2.py")) == 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("first_line", "encoding", "shown"),
    [
        ("# é", "utf-8-sig", "é"),
        ("# coding: latin-1", "latin-1", "\ufffd"),
        ("# coding: latin-1", "utf-16", "é"),
    ],
)
def test_a_traceback_quotes_the_line_that_ran(load, first_line, encoding, shown, line_end):
    source = line_end.join([first_line, "x = 1  # \f", "raise KeyError('é')", ""])
    with pytest.raises(ModelError, match="KeyError: 'é'") as raised:
        load(source.encode(encoding))
    frame = traceback.extract_tb(raised.value.__cause__.__traceback__)[-1]
    assert (frame.lineno, frame.line) == (3, "raise KeyError('é')".replace("é", shown))


@pytest.mark.parametrize(
    ("source", "name", "error", "message"),
    [
        ("", "", UsageError, "defines no `model` and no module class"),
        (NET, "", UsageError, "no example inputs.*--input"),
        (NET, "Nett", UsageError, "has no 'Nett'; it defines Net"),
        (NET + "class Other(Net): pass", "", UsageError, "any of Net, Other.*model.py:Other"),
        (NET.replace("gain=2", "gain"), "", UsageError, r"Net\(gain\) needs arguments"),
        (NET + "get_init_inputs = lambda: [1, 2]", "", UsageError, r"gives \[1, 2\], which Net"),
        ("model = 3", "", UsageError, "must be a module or a function, not int"),
        ("def model(): pass", "", UsageError, "returned nothing"),
        (NET + "def example_inputs(batch): pass", "", UsageError, "needs arguments"),
        (NET + ONE + "other_inputs = torch.ones(2)", "", UsageError, "must be a list of input tuples"),
        ("def model(:", "", ModelError, "SyntaxError"),
        ("def model(): 1 / 0", "", ModelError, r"model\(\) failed: ZeroDivisionError"),
        ("raise SystemExit(0)", "", ModelError, "__main__"),
        (b"\x80\x02\0\0", "", UsageError, "not Python source"),
        ("name = 'é'".encode("cp1252"), "", UsageError, "save it as UTF-8"),
        ("café = 1".encode("cp1252"), "", UsageError, "save it as UTF-8"),
        ("x = 1".encode("utf-16")[:-1], "", UsageError, "save it as UTF-8"),
        ("# é\ndef model(:".encode("cp1252"), "", ModelError, "SyntaxError"),
    ],
)
def test_a_bad_file_names_the_cause(load, source, name, error, message):
    with pytest.raises(error, match=message):
        load(source, name)


@pytest.mark.parametrize("statement", ["from helpers import GAIN", "from .helpers import GAIN"])
@pytest.mark.parametrize("in_package", [False, True])
def test_siblings_are_found_even_late_and_do_not_leak(load, tmp_path, statement, in_package):
    source = (
        f"import torch\n{statement}\n{ONE}def model(x):\n    import late\n    return x * GAIN + late.SHIFT\n"
    )
    path, files = list(sys.path), []
    for gain in (1, 2):
        folder = tmp_path / f"v{gain}" / "project"
        folder.mkdir(parents=True)
        (folder / "helpers.py").write_text(f"GAIN = {gain}")
        (folder / "late.py").write_text(f"SHIFT = {gain}0")
        if in_package:
            (folder / "__init__.py").touch()
        files.append(load(source, file=folder / "model.py"))
    assert [result(file) for file in files * 2] == [11, 22, 11, 22]
    assert sys.path == path
    assert not {"helpers", "late", "project", "model"} & sys.modules.keys()


def test_a_file_leaves_the_process_as_it_was(load, tmp_path):
    state = torch.get_rng_state().tolist(), os.getcwd(), list(sys.path), list(sys.argv)
    file = load(
        "import os, sys, torch\ntorch.set_default_dtype(torch.float64)\ntorch.set_grad_enabled(False)\n"
        f"torch.manual_seed(5)\nos.chdir({str(tmp_path)!r})\nsys.path.append('src')\nmodel = torch.neg\n{ONE}"
    )
    assert (torch.get_rng_state().tolist(), os.getcwd(), sys.path, sys.argv) == state
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32
    with file.active():
        assert torch.get_default_dtype() is torch.float64


def test_the_seed_decides_random_values(load):
    values = [result(load(NET + "example_inputs = torch.randn(1)", seed=seed)) for seed in (0, 0, 1)]
    assert values[0] == values[1] != values[2]


def test_described_inputs_and_dynamic_axes(load):
    inputs, dynamic = ["2X3:BF16:grad", "shift=2x3:i64:5..5"], ["*:0=batch", "x:-1=width,0=batch:1..8"]
    file = load(NET + ONE, inputs=inputs, dynamic=dynamic)
    (x,), axes = file.args, file.dynamic_shapes
    assert (x.shape, x.dtype, x.requires_grad) == ((2, 3), torch.bfloat16, True)
    assert file.kwargs["shift"].tolist() == [[5] * 3] * 2
    assert (axes["x"][1], axes["x"][0].max, axes["shift"]) == ("width", 8, {0: axes["x"][0]})


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("inputs", "2xthree", "write the shape"),
        ("inputs", "2x-1", "write the shape"),
        ("inputs", "2:f33", "unknown dtype 'f33'"),
        ("inputs", "2:i64:0.5..2", "whole numbers"),
        ("inputs", "2:u8:0..300", "--input 2:u8"),
        ("inputs", "99999x99999", "at most"),
        ("dynamic", "x", "write it as in"),
        ("dynamic", "y:0=n", "the inputs are x"),
        ("dynamic", "x:1=n", r"no axis 1 \(x is \[1\]\)"),
        ("dynamic", "x:0=n:4..2", "more than one size"),
    ],
)
def test_a_bad_description_names_the_cause(load, option, text, message):
    with pytest.raises(UsageError, match=message):
        load(NET + ONE, **{option: [text]})


@pytest.mark.parametrize(
    "optimizer",
    ["SGD(model.parameters())", "lambda: SGD(model.parameters())", "lambda model: SGD(model.parameters())",
     "lambda params: SGD(params)", "SGD"],
)  # fmt: skip
def test_the_names_for_training(load, optimizer):
    file = load(
        f"import torch\nfrom torch.optim import SGD\nmodel = torch.nn.Linear(1, 1)\n{ONE}"
        f"optimizer = {optimizer}\n"
        "loss_fn = torch.nn.functional.mse_loss\ndef example_labels(): return torch.zeros(1)"
    )
    assert file.optimizer.param_groups[0]["params"][0] is file.model.weight
    assert file.loss_fn(torch.full([1], 3.0), file.example_labels) == 9


TIED = """
import torch
with torch.device({device!r}):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1))
model[1].weight = model[0].weight
"""
STATE = {"0.weight": torch.tensor([[3.0]]), "1.bias": torch.tensor([1.0])}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "save",
    [
        lambda path: safetensors.torch.save_file(STATE, path),
        lambda path: torch.save(STATE, path),
        lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
        lambda path: torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in STATE.items()}}, path
        ),
    ],
)
def test_weights_are_loaded_and_stay_tied(load, tmp_path, save, device):
    save(tmp_path / "weights")
    file = load(TIED.format(device=device) + ONE, weights=tmp_path / "weights")
    assert result(file) == 10
    assert file.model[0].weight is file.model[1].weight


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0.weight": STATE["0.weight"], "2.bias": torch.ones(1)}, "lacks 1.bias; the model has no 2.bias"),
        (STATE | {"1.bias": torch.ones(2)}, "size mismatch for 1.bias"),
        (STATE | {"1.weight": torch.ones(1, 1)}, "are one tensor in the model, but differ"),
        (torch.nn.Linear(1, 1), "could run code"),
        (torch.ones(1), "holds a Tensor, not a state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(load, tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(UsageError, match=message):
        load(TIED.format(device="cpu") + ONE, weights=tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("file", "message"), [("w.pth", "--weights"), ("m.pt2", "damaged"), ("m.ipynb", "notebook")]
)
def test_other_kinds_of_file_are_explained(load, file, message):
    with pytest.raises(UsageError, match=message):
        load("{}", file=file)
