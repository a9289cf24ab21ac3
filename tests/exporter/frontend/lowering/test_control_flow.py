"""Branches and loops, against the same model written with Python's own."""

import copy
import types

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows

import exporter
from exporter import ir, passes
from exporter.debugging.stage_runtimes import stage_runtime
from exporter.execution.program import Program
from tests.exporter.frontend.lowering.agreement import AT_LEAST_TWO, agree, randn


def plain_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return tuple(carried)


def plain_scan(body, carried, xs, reverse=False):
    slices = []
    for x in xs.flip(0) if reverse else xs:
        carried, y = body(carried, x)
        slices.append(y)
    return carried, torch.stack(slices[::-1] if reverse else slices)


TRACED = types.SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=scan)
PLAIN = types.SimpleNamespace(
    cond=lambda flag, then, otherwise, operands=(): (then if flag else otherwise)(*operands),
    while_loop=plain_while,
    scan=plain_scan,
)


class Model(torch.nn.Module):
    def __init__(self, function, flow):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.function, self.flow = function, copy.copy(flow)

    def forward(self, x):
        return self.function(self, self.flow, x)


X = randn(4, 3).abs().detach().requires_grad_()


def agree_with_python(function, *others, **options):
    reference = Model(function, PLAIN)
    stages = agree(Model(function, TRACED), (X,), *others, reference=reference, **options)
    assert exporter.check(Program.of(stages), reference, (X,), runtime=stage_runtime(stages, "fx")).passed
    return stages


def like_x(tensor):
    return (tensor.detach().requires_grad_(),)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad / 2)


def test_cond_with_parameters_closures_and_a_nested_branch():
    def function(self, flow, x):
        hidden = self.first(x)
        hidden[0] = 1
        later = hidden.tanh()

        def positive(x):  # Its gradient would be NaN in the other branch.
            return {"y": x.sqrt() * hidden + later + Halved.apply(later), "count": (x > 1).sum()}

        def negative(x):
            y = flow.cond(x.min() < -5, lambda: self.second(later), lambda: hidden * Halved.apply(x))
            return {"y": y, "count": (x < 0).sum()}

        x = flow.cond(x.sum() > 0, positive, negative, (x,))
        return x["y"] * later, x["count"]

    stages = agree_with_python(function, like_x(-X), like_x(-9 * X))
    assert "stablehlo.if" in Program.of(stages).text


@pytest.mark.filterwarnings("ignore:Pred is a Python constant")
def test_cond_on_a_dynamic_size_and_with_a_mask_inside():
    def function(self, flow, x):
        return flow.cond(x.shape[0] > 5, lambda: x.sum(), lambda: x[x > 0.5].square().sum())

    agree_with_python(function, (randn(7, 3),), dynamic_shapes={"x": {0: "rows"}})


def test_while_loop_whose_length_depends_on_the_data():
    def function(self, flow, x):
        def body(count, state):
            return count + 1, state * 1.5 + self.first(state).tanh() * x[count % 4]

        return flow.while_loop(lambda _, state: state.abs().sum() < 30, body, (torch.tensor(0), x + 0))

    agree_with_python(function, like_x(X * 99), like_x(X / 9))


def test_scan_over_a_dynamic_length():
    def function(self, flow, x):
        def body(state, row):
            state = (self.first(state) + self.second(row)).tanh()
            return state, state * row

        return flow.scan(body, x[0] * 2, x), flow.scan(body, torch.zeros(3), x, reverse=True)[1]

    agree_with_python(function, (randn(7, 3),), dynamic_shapes={"x": {0: AT_LEAST_TWO}})


def test_map_and_associative_scan():
    def model(x):
        products = associative_scan(torch.mul, x, 0, combine_mode="generic")
        return map_rows(lambda row, y: row * y.sum(), x, x), products

    agree(model, (X,), targets=["onnx"], reference=lambda x: (x * x.sum(), x.cumprod(0)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: torch.cond(x.sum() > 0, lambda: x[0], lambda: x[:2]), "same shapes"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x.add_(1), lambda: x + 1), "writes to a tensor"),
        (lambda x: scan(lambda c, y: (c + torch.rand(3), y), x[0], x), "random numbers"),
    ],
)
def test_refusals(model, reason):
    with pytest.raises(exporter.UnsupportedError, match=reason):
        exporter.export(model, (X.detach(),))


def test_the_arms_of_cond_may_differ_in_size():
    def model(x):
        return torch.cond(x.sum() > 0, lambda: x[:1].clone(), lambda: x[:2].clone())

    x = torch.arange(3.0)
    run = exporter.export(model, (x,), target="onnx").compile()
    assert run(x + 1).tolist() == [1] and run(-1 - x).tolist() == [-1, -2]


def test_counted_loops_unroll_and_others_are_refused():
    def without_regions(function):
        graph = passes.optimize(ir.build(function, [ir.TensorType((), ir.DType.F32)]))
        return passes.legalize(graph, "flat", lambda node: not node.regions, lambda _: None)

    def counted(x):
        def outer(index, total):
            return ir.for_loop(2, lambda _, it: ir.cond(index > 0, lambda: it * x, lambda: it + x), [total])

        return ir.for_loop(3, outer, [x])

    graph = without_regions(counted)
    assert ir.interpret(graph, [torch.tensor(2.0).numpy()]) == [96]
    with pytest.raises(exporter.UnsupportedError, match="depends on the data"):
        without_regions(lambda x: ir.while_loop(lambda it: it < 9, lambda it: it * 2, [x]))
