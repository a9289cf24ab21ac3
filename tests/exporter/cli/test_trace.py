import shlex

import pytest
import torch

import exporter
from exporter.debugging.trace import search
from tools.faults import FAULTS

BLOCK = """from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.norm(self.first(x))
        hidden = nn.functional.gelu(hidden)
        return self.second(hidden.exp().sin()).softmax(-1)

model = Block().eval()
example_inputs = (torch.randn(5, 4),)
example_labels = torch.rand(5, 3)
loss_fn = nn.MSELoss()
optimizer = torch.optim.Adam(model.parameters())
"""
# Gets a sine wrong only when it is fused with the exponential before it.
FUSING = """
import onnx, onnxruntime

def compile(folder, options):
    model = onnx.load(f"{folder}/model.onnx")
    shown = {it.name for it in model.graph.output}
    shown |= {it.input[0] for it in model.graph.node if it.op_type == "Identity"}
    hidden = {node.output[0] for node in model.graph.node if node.op_type == "Exp"} - shown
    for node in model.graph.node:
        if node.op_type == "Sin" and node.input[0] in hidden:
            node.op_type = "Cos"
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda arrays: session.run(None, dict(zip([it.name for it in model.graph.input], arrays)))

import types
runtime = types.SimpleNamespace(compile=compile)
"""
OUT_OF_RANGE = """from torch import nn

class Norm(nn.Module):
    def forward(self, x):
        return x / x.square().mean(-1, keepdim=True).sqrt()

class Quiet(nn.Module):
    def forward(self, x):
        return x * 1e-3

model = nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 8), nn.Tanh(), Quiet()).eval()
example_inputs = (torch.randn(4, 8) * 1000,)
example_labels = torch.zeros(4, 8)
loss_fn = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
"""


@pytest.mark.parametrize("options", [[], ["--gradients", "--dynamic", "x:0=batch"], ["--train"]])
def test_a_sound_program_has_no_diverging_node(cli, model_file, options, monkeypatch):
    monkeypatch.setattr(search, "CHUNK_BYTES", 2000)
    run = cli("trace", model_file(BLOCK), "-t", "onnx", "--json", *options)
    result = run.json
    assert run.code == 0 and result["divergence"] is None
    (gelu,) = (node for node in result["nodes"] if node["aten"] == "aten.gelu.default")
    assert (gelu["line"], gelu["shape"], len(gelu["first"])) == (11, [5, 6], 3) and -0.17 <= gelu["low"] < 0
    assert any(node["backward"] for node in result["nodes"]) == bool(options)


def test_a_failed_check_leads_to_the_node_and_its_reproducer(cli, model_file):
    with FAULTS["gelu-tanh-for-erf"].planted():
        failed = cli(model_file(BLOCK), "--gradients", "--seed", "3", "-o", "artifact")
        command = failed.out.splitlines()[-1].partition(": ")[2]
        assert command == "export-mlir trace --gradients model.py --seed 3"
        traced = cli(*shlex.split(command)[1:])
        assert traced.code == 1 and traced.out.count("DIVERGES") == 1
        assert "diverges: gelu (aten.gelu.default) at" in traced.out and "model.py:11" in traced.out
        assert "its own error" in traced.out
        reproduce = shlex.split(traced.out.splitlines()[-1].partition(": ")[2])[1:]
        assert cli(*reproduce).code == 1
    assert cli(*reproduce).code == 0


def test_a_fault_that_exposure_hides_is_bisected(cli, model_file):
    model_file(FUSING, "fusing_runtime.py")
    run = cli("trace", model_file(BLOCK), "-t", "onnx", "--runtime", "fusing_runtime:runtime", "--json")
    found = run.json["divergence"]
    assert (found["aten"], found["cause"]) == ("aten.sin.default", "hidden")
    with open(found["reproducer"]) as file:
        assert file.read().count("torch.ops.") == 2


@pytest.mark.parametrize("options", [[], ["--train", "-t", "onnx"]])
def test_a_model_that_leaves_float16_is_diagnosed_and_cured(cli, model_file, options):
    options = [model_file(OUT_OF_RANGE), "--precision", "f16", *options]
    assert cli(*options).code == 1
    traced = cli("trace", *options)
    assert "OVERFLOWS" in next(line for line in traced.out.splitlines() if line.startswith("pow"))
    cure = shlex.split(traced.out.splitlines()[-1].partition("the check passes with: ")[2])
    assert cure[0] == "--keep-f32" and "1" in cure[1].split(",") and "2" not in cure[1].split(",")
    assert ("--loss-scale" in cure) == ("--train" in options)
    assert cli(*options, *cure).code == 0


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize(("precision", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_precision_computes_as_eager_does_in_that_type(precision, dtype, target):
    torch.manual_seed(0)
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.LayerNorm(8), torch.nn.GELU()),
        torch.randn(3, 64),
    )
    exact = model(x).detach()
    program = exporter.export_gradients(model, (x,), target=target, precision=precision)
    report = exporter.check(program, model, (x,))
    assert report.passed, str(report)
    kept = exporter.export(
        model, (x,), target=target, precision=precision, keep_f32=["0", "layer_norm", "2:gelu"]
    )
    torch.testing.assert_close(kept.compile()(x), exact)
    torch.testing.assert_close(program.compile()(x)[0].to(dtype), model.to(dtype)(x.to(dtype)))
    assert not torch.allclose(program.compile()(x)[0], exact)


def test_keep_f32_must_name_something():
    with pytest.raises(exporter.UsageError, match="'haed', but the model runs no module"):
        exporter.export(torch.nn.ReLU(), (torch.ones(1),), precision="f16", keep_f32=["haed"])
