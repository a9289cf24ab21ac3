"""Fusion finds its patterns, leaves their look-alikes alone, and keeps the results."""

import math

import numpy as np
import pytest

from exporter import ir, passes

ROOT = math.sqrt(2 / math.pi)


def fused_operations(function, *shapes):
    graph = passes.optimize(ir.build(function, [ir.TensorType(shape, ir.DType.F32) for shape in shapes]))
    fused = passes.fuse(graph)
    ir.verify(fused)
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) * 2 for shape in shapes]
    for actual, expected in zip(ir.interpret(fused, arrays), ir.interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    return [node.op.name for node in fused.nodes if node.op.name not in ("constant", "broadcast")]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + ir.tanh(ROOT * (x + 0.044715 * (x * x * x)))),
        lambda x: (ir.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) * 0.5 * x,
        lambda x: x * 0.5 * (1 + ir.erf(x / math.sqrt(2))),
    ],
)
def test_gelu_is_recognised(function):
    assert fused_operations(function, (50,)) == ["gelu"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.5 * (1 + ir.erf(x / 1.41421)),
        lambda x: x * 0.5 * (2 + ir.erf(x / math.sqrt(2))),
        lambda x: x * (1 + ir.erf(x / math.sqrt(2))),
        lambda x: x * 0.5 * (1 + ir.tanh(x / math.sqrt(2))),
        lambda x: x * 0.5 * (1 + ir.erf(ir.sin(x) / math.sqrt(2))),
        lambda x: [x * 0.5 * (1 + (shared := ir.erf(x / math.sqrt(2)))), shared],
    ],
)
def test_other_curves_are_left_alone(function):
    assert "gelu" not in fused_operations(function, (50,))


def test_a_linear_layer_keeps_its_leading_axes():
    def layer(x, weight, bias, shape=(2, 3, 5)):
        return ir.reshape(ir.linear(ir.reshape(x, (6, 4)), weight, bias, transposed=True), shape)

    shapes = (2, 3, 4), (5, 4), (5,)
    assert fused_operations(layer, *shapes) == ["linear"]
    assert fused_operations(lambda *it: layer(*it, (3, 2, 5)), *shapes) == ["reshape", "linear"]
    assert fused_operations(lambda *it: layer(*it, (2, 5, 3)), *shapes) == ["reshape", "linear", "reshape"]


@pytest.mark.parametrize(("fill", "combine", "count"), [(0, "add", 1), (1, "add", 2), (0, "max", 2)])
def test_rows_are_added_straight_into_their_sum(fill, combine, count):
    def gradient(total, rows):
        return ir.put(ir.full_like(total, fill), ir.constant([2, 0, 2]), rows, combine=combine) + total

    assert len(fused_operations(gradient, (4, 2), (3, 2))) == count
