"""A result that agrees with PyTorch's plain kernel is right, whatever a vendor's kernel gives."""

import pytest
import torch
from torch import nn

import exporter
from exporter.backend import compile_graph
from exporter.checking.baseline import Baseline
from exporter.checking.compare import compare
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.debugging.trace import Probe, trace
from exporter.frontend.capture import capture_forward
from exporter.frontend.extensions import USER_RULES

RUNS_ON_ONEDNN = []


@torch.library.custom_op("tests::vendor_tanh", mutates_args=())
def vendor_tanh(x: torch.Tensor) -> torch.Tensor:
    """Like oneDNN's gelu with AVX-512, it gives NaN for a float32 infinity unless oneDNN is off."""
    RUNS_ON_ONEDNN.append(torch.backends.mkldnn.enabled)
    is_faulty = torch.backends.mkldnn.enabled and x.dtype is torch.float32
    return torch.where(x.isinf() & is_faulty, torch.nan, x.tanh())


vendor_tanh.register_fake(torch.empty_like)
vendor_tanh.register_autograd(
    lambda ctx, grad: grad * (1 - ctx.saved_tensors[0] ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)

LOWERINGS = {
    "right": torch.tanh,
    "wrong at infinity": lambda x: torch.where(x.isinf(), 0.5, x.tanh()),
    "wrong elsewhere": lambda x: torch.where(x.isinf(), x.tanh(), x.tanh() * 1.001),
}


@pytest.fixture(params=LOWERINGS)
def verdict(request):
    """Lowers the operator in one way, and gives the verdict that this deserves."""
    torch.manual_seed(0)
    RUNS_ON_ONEDNN.clear()
    exporter.register_decomposition(vendor_tanh)(LOWERINGS[request.param])
    yield "pass" if request.param == "right" else "wrong"
    del USER_RULES[torch.ops.tests.vendor_tanh.default]
    assert torch.backends.mkldnn.enabled


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.head = nn.Parameter(torch.randn(16)), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(vendor_tanh(x + self.shift))


def with_infinity():
    x = torch.randn(3, 16)
    x[:, 0] = torch.inf  # So every result of the default kernel is NaN, and gives no usable limit.
    return x


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_the_check(verdict, export):
    model, args = Net(), (with_infinity(),)
    assert model(*args).isnan().all()
    report = exporter.check(export(model, args, target="onnx"), model, args)
    assert report.verdict == verdict
    assert verdict == "wrong" or "oneDNN" in str(report)


def test_a_training_step(verdict):
    model, args, labels, loss_fn = Net(), (with_infinity(),), torch.randn(3, 4), nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters())
    program = exporter.export_train_step(model, loss_fn, optimizer, args, labels, target="onnx")
    report = exporter.check(program, model, args, loss_fn=loss_fn, optimizer=optimizer, labels=labels)
    assert report.verdict == verdict


def test_trace(verdict):
    x = with_infinity()
    stages = Stages(capture_forward(Net(), (x,), {}, None), ExportOptions("onnx"))
    found = trace(Probe(stages, {"x": x}))
    diverging = [row.origin.aten for row in found.rows if row.verdict != "pass"]
    assert diverging == ["tests.vendor_tanh.default"] * (verdict == "wrong")


def test_the_compile_backend(verdict):
    torch.compiler.reset()
    run = torch.compile(Net(), backend=compile_graph, options={"target": "onnx", "check": True})
    if verdict == "pass":
        assert run(with_infinity()).isfinite().all()
    else:
        with pytest.raises(exporter.errors.CheckFailed):
            run(with_infinity())


def test_frozen_expectations(verdict):
    model, args = Net(), (with_infinity(),)
    program = exporter.export(model, args, target="onnx")
    baseline = Baseline.of(program, model, args)
    baseline.check(program, lazy=True)
    (expectation,) = baseline.expectations().values()
    assert compare(program.compile()(*args).numpy(), expectation).verdict == verdict


def test_the_plain_kernels_run_only_after_a_miss(verdict):
    model, args = Net(), (torch.randn(3, 16),)
    report = exporter.check(exporter.export(model, args, target="onnx"), model, args)
    assert RUNS_ON_ONEDNN.count(False) == (not report.passed)
