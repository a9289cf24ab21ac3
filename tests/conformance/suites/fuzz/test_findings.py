"""Faults that generated models have found."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import exporter
from conformance.harness import oracle
from conformance.results import Verdict
from conformance.suites.fuzz.judging import as_refusal
from exporter.errors import UsageError
from exporter.execution.program import Program

FINDINGS = {
    "hardsigmoid's slope in float64": (F.hardsigmoid, [torch.tensor([-3.0, 0.5, 3.0]).double()], "gradients"),
    "trigamma in float64": (torch.digamma, [torch.tensor([0.3, 1.25]).double()], "gradients"),
    "the lower tail of SiLU": (F.silu, [torch.linspace(-17, -9, 9)], "forward"),
    "sinc at its zeros": (torch.sinc, [torch.tensor([-1.0, 2.0]).double()], "forward"),
    "a write to windows that only touch": (
        lambda x: x.unfold(0, 2, 2).select_scatter(x[:2] * 3, 0, 1),
        [torch.arange(5.0)],
        "gradients",
    ),
}


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize("name", FINDINGS)
def test_it_matches_eager(name, target):
    function, tensors, mode = FINDINGS[name]
    inputs = [it.clone().requires_grad_(mode == "gradients" and it.is_floating_point()) for it in tensors]
    outcome = oracle.judge_on(oracle.Case(lambda *xs: function(*xs), inputs, mode=mode), target)
    assert outcome.verdict is Verdict.PASS, outcome.detail


@pytest.mark.parametrize("target", ["linalg", "tosa"])
def test_gate_gradients_that_begin_alike_on_iree(target):
    torch.manual_seed(0)
    case = oracle.Case(torch.nn.GRUCell(1, 1), [torch.ones(1, 1, requires_grad=True)], mode="gradients")
    outcome = oracle.judge_on(case, target)
    assert outcome.verdict is Verdict.PASS, outcome.detail


@pytest.mark.parametrize(("target", "axes"), [("linalg", None), ("onnx", {"x": {2: "h", 3: "w"}})])
def test_windows_of_one_element_with_gaps(target, axes):
    def model(x):
        y, weight = x.round(decimals=1), torch.ones(1, 1, 1, 1)
        pools = F.avg_pool2d(y, 1, (1, 2)), *F.max_pool2d(y, 1, 2, ceil_mode=True, return_indices=True)
        return *pools, F.conv2d(y, weight, stride=2, padding=1), y.exp().sum()

    x, other = (torch.linspace(-2, 2, math.prod(it)).view(1, 1, *it) for it in ((5, 7), (9, 11)))
    case = oracle.Case(model, [x], dynamic_shapes=axes, other_inputs=[(other,)] * bool(axes))
    outcome = oracle.judge_on(case, target)
    assert outcome.verdict is Verdict.PASS, outcome.detail


def test_a_pooled_image_as_indices_with_channels_last():
    case = oracle.Case(lambda x: x.flatten()[F.avg_pool2d(x, 2).long()], [torch.ones(1, 2, 4, 4)])
    outcome = oracle.judge_on(case, "tosa")
    assert outcome.verdict is Verdict.PASS, outcome.detail


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: x.slice_scatter(y, 1, 0, None, 2), [(4, 2, 4, 5, 2), (4, 1, 4, 5, 2)]),
        (lambda x, y: (x.T @ torch.zeros(2, 2) - y).T.tril(), [(2, 2), (2, 2)]),
    ],
)
def test_tensors_of_zeros_on_iree(function, shapes):
    torch.manual_seed(0)
    case = oracle.Case(function, [torch.randn(it, requires_grad=True) for it in shapes], mode="gradients")
    outcome = oracle.judge_on(case, "linalg")
    assert outcome.verdict is Verdict.PASS, outcome.detail


@pytest.mark.parametrize("target", ["linalg", "tosa", "stablehlo"])
def test_a_reduction_that_is_read_along_two_axes_on_iree(target):
    def squared_distances(x, products):
        squares = (x * x).sum(1)
        return squares[:, None] + squares[None, :] - 2 * products

    torch.manual_seed(0)
    outcome = oracle.judge_on(oracle.Case(squared_distances, [*torch.randn(2, 40, 40)]), target, "iree")
    assert outcome.verdict is Verdict.PASS, outcome.detail


def test_a_fixed_index_bounds_a_dynamic_size():
    run = exporter.export(
        lambda x: x.select_scatter(x[0], 0, 3), (torch.ones(7),), target="onnx", dynamic_shapes=({0: "n"},)
    ).compile()
    assert run(torch.arange(4.0)).tolist() == [0, 1, 2, 0]
    with pytest.raises(UsageError, match="n is 3"):
        run(torch.ones(3))


@pytest.mark.parametrize("function", [torch.var, torch.std, lambda x: x.norm(), lambda x: x[None].norm(1, 1)])
def test_equal_terms_in_a_variance_or_a_norm_are_not_a_fault(function):
    case = oracle.Case(lambda x: function(x), [torch.tensor([0.1, -0.1]).repeat(1500)])
    assert oracle.judge_on(case, "stablehlo", "interpreter").verdict is Verdict.PASS
    case.baseline, case.model = None, lambda x: function(x * 1.001)
    assert oracle.judge_on(case, "stablehlo", "interpreter").verdict is Verdict.WRONG


def test_autograds_own_zeros_do_not_crash_the_check():
    def model(x):
        return F.dropout(x) + x.deg2rad().sgn()

    x = torch.ones(2, 36, requires_grad=True)
    assert exporter.check(exporter.export_gradients(model, (x,), target="onnx"), model, (x,)).passed


@pytest.mark.parametrize("dynamic_shapes", [None, {"x": {0: "n"}, "y": {0: "n"}}])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.tensordot(x, y, ([0], [0])).sgn(),
        lambda x, y: F.linear(x[None], y).sgn(),
        lambda x, y: (x * y).sum(0).sgn(),
        lambda x, y: (x.sqrt() * y).sgn() + x,
        lambda x, y: (x.log() * y).t().sgn(),
        lambda x, y: torch.func.jvp(lambda it: (it + 1).log() * x.log().detach(), (y,), (y,))[1],
    ],
    ids=["tensordot", "linear", "sum", "an infinite slope", "an infinite factor", "a missing tangent"],
)
def test_autograds_own_zeros_are_traced_as_eager_treats_them(function, dynamic_shapes):
    x, y = (
        torch.arange(10.0).view(5, 2).requires_grad_(),
        torch.linspace(1, 2, 10).view(5, 2).requires_grad_(),
    )
    case = oracle.Case(function, [x, y], mode="gradients", dynamic_shapes=dynamic_shapes)
    outcome = oracle.judge_on(case, "onnx")
    assert outcome.verdict is Verdict.PASS, outcome.detail


def add_to_a_window(x):
    x = x.clone()
    x.as_strided((3, 2), (1, 1))[0].add_(1)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.unfold(0, 2, 1).select_scatter(x[2:], 0, 0),
        lambda x: x.unfold(0, 3, 1).slice_scatter(x[None, 1:], 0, 0, 1),
        lambda x: x.unfold(0, 2, 1).diagonal_scatter(x[2:]),
        add_to_a_window,
    ],
)
def test_a_write_to_overlapping_windows_is_refused(function):
    outcome = oracle.judge_on(oracle.Case(function, [torch.arange(4.0)]), "onnx")
    assert outcome.verdict is Verdict.UNSUPPORTED and "share memory" in outcome.detail


@pytest.mark.parametrize(
    "function", [torch.sum, torch.mean, lambda x: F.mse_loss(x, -x), lambda x: x[None].sum(1)]
)
def test_adding_equal_terms_in_a_row_is_not_a_fault(function):
    case = oracle.Case(lambda x: function(x), [torch.full((3000,), 0.1)])
    assert oracle.judge_on(case, "stablehlo", "interpreter").verdict is Verdict.PASS
    case.baseline = None
    case.model = lambda x: function(x[1:] if function is torch.sum else x * 1.001)
    assert oracle.judge_on(case, "stablehlo", "interpreter").verdict is Verdict.WRONG


def test_only_a_size_that_the_program_rules_out_is_a_refusal():
    def verdict(size, error=None):
        others, axes = [(torch.ones(size),)], {"x": {0: "n"}}
        case = oracle.Case(
            lambda x: x + 1 if x.shape[0] % 2 else (x, x),
            [torch.ones(7)],
            dynamic_shapes=axes,
            other_inputs=others,
        )
        outcome = oracle.judge_on(case, "onnx")
        if error:
            outcome = dataclasses.replace(outcome, verdict=Verdict.INTERNAL_ERROR, error=error)
        return as_refusal(case, outcome).verdict

    assert verdict(8) is Verdict.UNSUPPORTED
    assert verdict(9, UsageError("a cotangent has another shape")) is Verdict.INTERNAL_ERROR


def test_a_case_has_the_same_dropout_in_every_process():
    masks = []
    for process_seed, seed in enumerate((0, 0, 1)):
        torch.manual_seed(process_seed)
        program = Program.of(oracle.Case(torch.nn.Dropout(), [torch.ones(64)], seed=seed).stages_for("onnx"))
        masks.append(program.compile()(torch.ones(64)).tolist())
    assert masks[0] == masks[1] != masks[2]


@pytest.mark.parametrize("runtime", ["iree", "xla", "interpreter"])
@pytest.mark.parametrize(("length", "padding"), [(5, 0), (2, 1)])
def test_a_single_window_that_leaves_elements_over(length, padding, runtime):
    layer = torch.nn.Conv2d(1, 1, (1, 3), (1, 3), (0, padding))
    case = oracle.Case(layer, [torch.arange(1.0, length + 1).view(1, 1, 1, -1)])
    outcome = oracle.judge_on(case, "stablehlo", runtime)
    assert outcome.verdict is Verdict.PASS, outcome.detail


def test_iree_does_not_update_a_weight_that_is_still_read():
    model = torch.nn.Bilinear(2, 2, 2)
    model.forward = lambda: model.weight
    case = oracle.TrainingCase(
        model,
        [],
        loss_fn=F.mse_loss,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        labels=torch.ones(2, 2, 2),
    )
    outcome = oracle.judge_on(case, "stablehlo", "iree")
    assert outcome.verdict is Verdict.PASS, outcome.detail
