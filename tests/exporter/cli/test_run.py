import numpy as np
import pytest
import safetensors.numpy
import torch

import exporter

X, IDS = np.array([[1, 2], [3, 4], [5, 6]], np.float32), np.array([2, 0, 1])
EXPECTED = [[51, 62], [13, 24], [35, 46]]


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.tensor(X * 10))

    def forward(self, x, ids):
        return x + torch.nn.functional.embedding(ids, self.table)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("saved"), (torch.tensor(X), torch.tensor(IDS))
    exporter.export(Lookup(), inputs, target="onnx", dynamic_shapes=[{0: "n"}] * 2).save(folder)
    return folder


def npz(*arrays, **named):
    np.savez_compressed("x.npz", *arrays, **named)
    return ["x.npz"]


def npy(*specs):
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    return specs


@pytest.mark.parametrize(
    "save",
    [
        lambda: npz(ids=IDS, x=X),
        lambda: npz(X, IDS),
        lambda: npz(IDS, x=X),
        lambda: npz(X.astype(np.float64), IDS.astype(np.int32)),
        lambda: npz(np.asfortranarray(X).astype(">f4"), IDS),
        lambda: npy("x.npy", "ids.npy"),
        lambda: npy("ids=ids.npy", "x=x.npy"),
        lambda: safetensors.numpy.save_file({"x": X, "ids": IDS}, "x") or ["x"],
    ],
)
def test_inputs_however_they_were_saved(cli, saved, save):
    run = cli("run", saved, *(f"--inputs={spec}" for spec in save()), "-o", "new/y.npz", "--json")
    assert run.json["outputs"][0]["values"] == np.load("new/y.npz")["output"].tolist() == EXPECTED


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: [], "--inputs is needed; the program takes x: float32[n, 2], ids: int64[n]"),
        (lambda: npz(x=X), "no value for ids"),
        (lambda: npz(x=X, idz=IDS), "'idz', which is not an input"),
        (lambda: npz(X, IDS, IDS), "3 arrays are given"),
        (lambda: npz(X, IDS[:2]), "ids has shape [2]"),
        (lambda: npz(X, IDS + 1), "ids holds 3"),
        (lambda: npz(X, IDS + 0.5), "cannot hold its value 2.5"),
        (lambda: npz(X.astype(float) * 1e300, IDS), "cannot hold its value 1e+300"),
        (lambda: npz(X, [{}]), "Object arrays cannot be loaded"),
        (lambda: npz(X, ["a"] * 3), "but the program takes int64"),
        (lambda: npy("x=x.npy", "x=x.npy"), "x is given twice"),
        (lambda: ["absent.npz"], "cannot read absent.npz"),
        (lambda: [__file__], "not an .npz, .npy or .safetensors file"),
    ],
)
def test_bad_inputs_name_the_cause(cli, saved, save, message):
    run = cli("run", saved, *(f"--inputs={spec}" for spec in save()))
    assert run.code == 2 and message in run.err


def test_the_inputs_are_not_overwritten(cli, saved):
    assert cli("run", saved, "--inputs", *npz(X, IDS), "-o", "./x.npz").code == 2
    assert np.load("x.npz").files == ["arr_0", "arr_1"]


def test_cotangents_are_ones_unless_given(cli):
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    exporter.export_gradients(lambda x: x * x, (x,)).save("saved")
    bits = x.detach().view(torch.uint16).numpy()
    gradient = lambda files: cli("run", "saved", "--inputs", *files, "--json").json["outputs"][1]["values"]  # noqa: E731
    assert gradient(npz(bits)) == [2, 4]
    assert gradient(npz(bits, np.array([3.0, -1.0]))) == [6, -4]
    assert "grad.x  [2]    bfloat16" in cli("run", "saved", "--inputs", "x.npz").out


def test_a_hand_edited_module_is_what_runs(cli, tmp_path):
    exporter.export(lambda x: x + x, (torch.ones(1),)).save("saved")
    module = tmp_path / "saved" / "model.mlir"
    module.write_text(
        module.read_text().replace("stablehlo.add", "stablehlo.multiply"), "utf-8-sig", newline="\r\n"
    )
    assert cli("run", "saved", "--inputs", *npz([3.0]), "--json").json["outputs"][0]["values"] == [9]
    module.write_text(module.read_text().replace("multiply", "mutliply"))
    run = cli("run", "saved", "--inputs", "x.npz")
    assert run.code in (1, 2) and "mutliply" in run.err
