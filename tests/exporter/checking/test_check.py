"""A fault is planted by exporting one model and checking the program against another."""

import collections
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from exporter.checking.arithmetic import in_float64
from exporter.checking.baseline import Baseline
from exporter.checking.compare import compare
from exporter.errors import ModelError
from exporter.frontend.sandbox import sandbox


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(exported, model, *args, gradients=False, **options):
    export = exporter.export_gradients if gradients else exporter.export
    return exporter.check(export(exported, args, target="onnx"), model, args, **options)


def norm(eps):
    return lambda x: F.layer_norm(x, x.shape[-1:], eps=eps)


def nudged(x):
    x = x.clone()
    x[3, 5] += 1e-4
    return x


FAULTS = {
    "epsilon": (norm(1e-6), norm(1e-5)),
    "gelu": (lambda x: F.gelu(x, approximate="tanh"), F.gelu),
    "one element": (lambda x: nudged(x @ x.T), lambda x: x @ x.T),
    "small tensor": (lambda x: (x, x * 1e-20), lambda x: (x, x * -1e-20)),
    "biased variance": (lambda x: x.var(correction=0), lambda x: x.var()),
    "half inside": (lambda x: x.half().float().exp(), torch.exp),
    "integer": (lambda x: (x * 9).round().long(), lambda x: (x * 9).long()),
    "nan": (lambda x: x.log().nan_to_num(), torch.log),
    "dtype": (lambda x: x.double(), lambda x: x + 0),
    "shape": (lambda x: x[None], lambda x: x + 0),
    "container": (lambda x: [x, x], lambda x: (x, x)),
    "key": (lambda x: {"a": x}, lambda x: {"b": x}),
    "constant": (lambda x: (x, 1), lambda x: (x, 2)),
    "lost mutation": (lambda x: x + 1, lambda x: x.add_(1)),
    "invented mutation": (lambda x: x.add_(1), lambda x: x + 1),
    # In each of these, float64 and float32 part for a reason other than rounding.
    "beside an overflow": (
        lambda x: nudged((x * 40).exp().clamp(max=1)),
        lambda x: (x * 40).exp().clamp(max=1),
    ),
    "lost overflow": (lambda x: x + 0, lambda x: x * 1e30 * 1e30 / 1e30 / 1e30),
    "epsilon of the dtype": (
        lambda x: x / (x.abs() + 1e5 * 1e-6),
        lambda x: x / (x.abs() + 1e5 * torch.finfo(x.dtype).eps),
    ),
    "beside a flip": (
        lambda x: nudged(x + ((x > 2).float() + 1e-9 > 1)),
        lambda x: x + ((x > 2).float() + 1e-9 > 1),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_wrong(name):
    faulty, model = FAULTS[name]
    x = torch.randn(16, 32)
    assert check(model, model, x).passed
    assert check(faulty, model, x).verdict == "wrong"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    x = torch.randn(8, 8).to(dtype)
    assert check(lambda x: (x @ x).tanh(), lambda x: (x @ x).tanh(), x).passed
    off = {torch.float16: 1.02, torch.bfloat16: 1.2, torch.float64: 1 + 1e-8}[dtype]
    assert check(lambda x: x.tanh() * off, torch.tanh, x).verdict == "wrong"


def test_a_fault_in_the_gradient_alone():
    x = torch.randn(8, requires_grad=True)
    report = check(lambda x: x * x.detach(), lambda x: x * x, x, gradients=True)
    assert [(row.role, row.verdict) for row in report.rows] == [("output", "pass"), ("gradient", "wrong")]


def test_cotangents_are_not_all_ones():
    x = torch.randn(8, requires_grad=True)
    assert not check(
        lambda x: x.softmax(0).detach() + 0 * x, lambda x: x.softmax(0), x, gradients=True
    ).passed


EQUALS = {
    "order of a sum": (lambda x: (x[0] + x[2]) + x[1], lambda x: (x[0] + x[1]) + x[2]),
    "cancellation": (lambda x: (x[0] - x[1]) * (x[0] + x[1]), lambda x: x[0] * x[0] - x[1] * x[1]),
    "gelu's tail": (lambda x: F.gelu(x[0] - 3), lambda x: F.gelu(x[0] - 3)),
    "softmax": (lambda x: x.exp() / x.exp().sum(), lambda x: x.softmax(0)),
    "zero gradient": (
        lambda x: (x - x.mean()).sum() + x[0].detach(),
        lambda x: (x - x.sum() / 3).sum() + x[0].detach(),
    ),
    "norm": (lambda x: (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt(), norm(1e-5)),
}


@pytest.mark.parametrize("name", EQUALS)
def test_an_equally_good_form_passes_on_tiny_tensors(name):
    other, model = EQUALS[name]
    example, *more = [torch.randn(3, requires_grad=True) for _ in range(25)]
    report = check(other, model, example, gradients=True, other_inputs=more)
    assert report.passed, report


def test_noise_that_swamps_the_signal_is_inconclusive():
    report = check(lambda x, y: x / 2, lambda x, y: (x + y) - y, torch.randn(9) / 50, torch.rand(9) * 1e6)
    assert (report.verdict, report.passed) == ("inconclusive", False)
    assert "try other inputs" in str(report)


def test_a_near_tie_in_an_integer_is_inconclusive():
    report = check(lambda x: x == x, lambda x: x / 3.3 * 3.3 == x, torch.randn(64))
    assert report.verdict == "inconclusive"


def test_a_size_that_hangs_on_a_near_tie_is_inconclusive():
    x = torch.randn(64)
    assert check(lambda x: x + 0, lambda x: x[x / 3.3 * 3.3 == x], x).verdict == "inconclusive"
    assert check(lambda x: x + 0, lambda x: x[x > 0], x).verdict == "wrong"


class Counter(nn.Module):
    def __init__(self, step=1):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        result = x + self.total
        self.total = self.total + self.step * x
        return result


def test_state_carries_over_in_step_with_eager():
    x, more = torch.randn(3), [(torch.randn(3),), {"x": torch.randn(3)}, torch.randn(3)]
    report = check(Counter(), Counter(), x, other_inputs=more)
    assert report.passed
    assert len(report.rows) == 8
    failures = check(Counter(2), Counter(), x, other_inputs=more[:1]).failures
    assert {(row.call, row.name) for row in failures} == {(0, "total"), (1, "total"), (1, "output")}


def test_other_inputs_catch_a_constant_that_was_folded():
    x = torch.randn(3)
    fixed = x.clone()
    report = check(lambda x: fixed + 0, lambda x: x + 0, x, other_inputs=[(x + 1,)])
    assert [row.verdict for row in report.rows] == ["pass", "wrong"]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.plain, self.derived = torch.zeros(3), self.linear.bias * 2
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.plain.add_(1)
        _ = torch.rand(1), random.random(), np.random.rand()
        return self.norm(self.linear(x.mul_(2))) + self.plain + self.derived


@pytest.mark.parametrize("in_closure", [False, True])
def test_nothing_is_changed(in_closure):
    module, x = Restless(), torch.randn(4, 3)
    module.linear.weight.grad = torch.ones(3, 3)
    program = exporter.export_gradients(lambda x: x.mul_(2) + 1, (x,), target="onnx")

    def snapshot():
        tensors = [*module.state_dict().values(), module.plain, module.derived, x, module.linear.weight.grad]
        facts = [(it.dtype, it.data_ptr(), it.tolist()) for it in tensors], module.calls, len(module.seen)
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]
        return facts, generators, module.linear.bias.grad, torch.get_default_dtype()

    before = snapshot()
    report = exporter.check(program, (lambda x: module(x)) if in_closure else module, (x,))
    assert report.verdict == "wrong"
    assert not report.notes
    assert snapshot() == before
    module.derived.sum().backward()


def test_the_reference_is_float64_throughout():
    weight, x = torch.tensor([1.0]), torch.tensor([1e-10])

    def model(x):
        made = torch.ones(1, dtype=torch.float32) + torch.tensor([0.0], dtype=torch.half)
        pair = torch.complex(x.float(), x.float()).to(torch.complex64) + 1
        return weight + x.float() - made, pair.real - 1, torch.zeros(1).add_(1).add_(x) - 1

    with sandbox(model, wide=True) as copy, in_float64():
        results = model(copy(x))
    assert [result.item() for result in results] == pytest.approx([1e-10] * 3, rel=1e-5, abs=0)


def test_says_when_float64_cannot_run():
    def model(x):
        assert x.dtype is torch.float32, "float32 only"
        return x.exp()

    x = torch.randn(8)
    report = check(model, model, x)
    assert report.passed
    assert "float32 only" in report.notes[0]
    assert check(lambda x: x.exp() + 1e-3, model, x).verdict == "wrong"


def test_a_failure_in_eager_names_the_call():
    program = exporter.export(lambda x: x + 1, (torch.ones(2),), target="onnx")
    with pytest.raises(ModelError, match=r"other_inputs\[0\]"):
        exporter.check(program, lambda x: x.view(2) + 1, (torch.ones(2),), other_inputs=[(torch.ones(3),)])


def test_results_of_every_kind():
    Pair = collections.namedtuple("Pair", "left right")

    def model(x):
        return {"pair": Pair(x > 0, None), "rows": x.shape[0], "empty": x[:0]}

    program = exporter.export(model, (torch.randn(3),), target="onnx", dynamic_shapes={"x": {0: "n"}})
    report = exporter.check(program, model, torch.randn(3), other_inputs=[torch.randn(5)], explore=False)
    assert report.passed
    assert len(report.rows) == 6


def test_the_table_sums_up_gradients():
    model = nn.Sequential(*[nn.Linear(3, 3) for _ in range(5)])
    report = check(model, model, torch.randn(2, 3), gradients=True)
    assert len(str(report).splitlines()) <= 7
    assert "7 more gradients" in str(report)
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert data["passed"]
    assert len(data["rows"]) == 11


def test_stored_expectations_judge_without_the_model():
    x = torch.randn(16, 32)
    program = exporter.export(norm(1e-5), (x,), target="onnx")
    (expectation,) = Baseline.of(program, norm(1e-5), (x,)).expectations().values()
    assert compare(program.compile()(x).numpy(), expectation).verdict == "pass"
    assert compare(norm(1e-6)(x).numpy(), expectation).verdict == "wrong"
