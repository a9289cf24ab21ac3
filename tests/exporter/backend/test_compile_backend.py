import copy
import json
import tomllib
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import exporter
from exporter.runtimes import get_runtime
from exporter.runtimes.base import Runtime
from tests.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("", PROJECT["entry-points"]["torch_dynamo_backends"]["export_mlir"], "").load()


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    exporter.compile_report(clear=True)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=BACKEND, dynamic=dynamic, options={"target": "onnx", **options})


@torch.library.custom_op("tests::opaque_cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Linear(9, 4)

    def forward(self, x):
        x = self.norm(self.conv(x)).transpose(1, 2)
        if x.max() > 0:  # A graph break.
            x = x.relu()
        return self.head(x.reshape(x.shape[0], -1))


def train(model, run, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for x in batches:
        optimizer.zero_grad()
        run(x).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_an_unchanged_loop_trains_with_graph_breaks_and_dynamic_shapes(target, tmp_path):
    model = Branching()
    twin, batches = copy.deepcopy(model), [torch.randn(size, 2, 4) for size in (5, 6, 7, 10)]
    run = compiled(model, dynamic=True, target=target, dump=tmp_path, check=True)
    torch.testing.assert_close(train(model, run, batches), train(twin, twin, batches))
    folders = sorted(it for it in tmp_path.iterdir() if it.is_dir())
    assert [it.name for it in folders] == ["0000-forward", "0001-forward", "0002-backward", "0003-backward"]
    assert "aten.convolution" in (folders[0] / "fx_graph.py").read_text()
    assert all(exporter.load(it).manifest.symbols for it in folders)


def test_dropout_follows_manual_seed():
    run, x = compiled(lambda x: F.dropout(x, 0.5), check=True), torch.ones(64, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def opaque(x):
    return cube(x.sin()).cos()


def test_an_unsupported_operator_is_an_error():
    with pytest.raises(
        exporter.UnsupportedError, match=r"(?s)opaque_cube.*test_compile_backend.py:\d+.*fallback"
    ):
        compiled(opaque)(torch.ones(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fallback_runs_just_that_operator_in_eager(dynamic, tmp_path):
    x = torch.randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match="opaque_cube.default ran on eager"):
        result = compiled(opaque, dynamic, fallback=True, dump=tmp_path)(x)
    torch.testing.assert_close(*((it, torch.autograd.grad(it.sum(), x)) for it in (result, opaque(x))))
    report = exporter.compile_report()
    assert [it.operators for it in report if it.place == "eager"] == [("tests.opaque_cube.default",)]
    assert {"aten.sin.default", "aten.cos.default"} <= {op for it in report for op in it.operators}
    assert len(json.loads((tmp_path / "report.json").read_text())["placements"]) == len(report)


class Altered(Runtime):
    name = "altered"

    def __init__(self, change):
        self.change = change

    def load(self, artifact, options):
        executable = get_runtime(None, "onnx").load(artifact, options)
        get = executable.get
        executable.get = lambda handle: self.change(get(handle))
        return executable


def test_measured_fallback_keeps_the_faster():
    def slowly(array):
        torch.ones(300, 300).matrix_power(64)
        return array

    x = torch.randn(3)
    torch.testing.assert_close(
        compiled(lambda x: x.sin(), fallback="measured", runtime=Altered(slowly))(x), x.sin()
    )
    ((placement),) = exporter.compile_report()
    assert placement.place == "eager" and "ms exported" in placement.reason


def test_check_catches_a_wrong_runtime():
    with pytest.raises(exporter.CheckFailed, match="wrong"):
        compiled(lambda x: x.sin(), check=True, runtime=Altered(lambda it: it * 1.001))(torch.randn(3))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'targte'"):
        compiled(lambda x: x + 1, targte="onnx")(torch.ones(1))


def test_trace_and_precision(capsys):
    def model(x):
        return (x * x).sqrt()

    x = torch.tensor([300.0, 1.001])
    assert compiled(model, precision="f16", trace=True)(x)[0] == torch.inf
    printed = capsys.readouterr().err
    assert "OVERFLOWS" in printed and "proposed keep_f32: ['mul', 'sqrt']" in printed
    torch.compiler.reset()
    torch.testing.assert_close(compiled(model, precision="f16", keep_f32=["mul", "sqrt"])(x), x)
