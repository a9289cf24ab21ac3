"""The optimiser keeps results as they are, and removes what it should."""

import numpy as np
import pytest

from exporter import ir, passes
from exporter.ir import DType


def optimized(function, *shapes):
    graph = ir.build(function, [ir.TensorType(shape, DType.F32) for shape in shapes])
    result = passes.optimize(graph)
    ir.verify(result)
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(np.float32) for shape in shapes]
    for actual, expected in zip(ir.interpret(result, arrays), ir.interpret(graph, arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return result


def _mask(x):
    return ir.full((1, 1, 3, 3), 0, x.dtype)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: ir.neg(-(x * 1 + 0)), ""),
        (lambda x: ir.exp(x) + ir.exp(x), "exp add"),
        (lambda x: ir.convert(ir.convert(x, DType.F64), DType.F32), ""),
        (lambda x: ir.convert(ir.convert(x, DType.F16), DType.F32), "convert convert"),
        (lambda x: x[1:][:, 1:][:1, ::2], "slice"),
        (lambda x: ir.concat([ir.exp(x), x], 0)[3:], ""),
        (lambda x: ir.reverse(ir.reverse(x, [0, 1]), [0]), "reverse"),
        (lambda x: ir.swap_axes(ir.broadcast(x, (2, 3, 4))), "transpose reshape broadcast"),
        (lambda x: ir.select(ir.positions(x.shape, 0) < 0, ir.exp(x), x), ""),
        (lambda x: ir.attention(y := x[None, None], y, y, _mask(x), 1.0), "reshape attention"),
    ],
)
def test_what_is_left(function, left):
    assert sorted(node.op.name for node in optimized(function, (3, 4)).nodes) == sorted(left.split())


def test_folding_never_grows_a_constant():
    graph = optimized(lambda x: x + ir.convert(ir.iota(200)[:, None] * ir.iota(200), DType.F32), (200, 200))
    assert max(node.output.numel for node in graph.nodes if node.op.name == "constant") == 200


def test_the_two_zeros_are_different_constants():
    optimized(lambda x: [1 / (ir.abs_(x) * 0.0), 1 / (ir.abs_(x) * -0.0)], (2,))


def _random_move(x, random):
    axis = int(random.integers(x.rank))
    start = int(random.integers(x.shape[axis]))
    moves = [
        lambda: ir.transpose(x, random.permutation(x.rank).tolist()),
        lambda: ir.broadcast(
            x, [2 if size == 1 and random.random() < 0.6 else size for size in (1, *x.shape)]
        ),
        lambda: ir.unsqueeze(x, axis),
        lambda: ir.reshape(x, [size for size in x.shape if size != 1] or [1]),
        lambda: ir.flatten(x, axis),
        lambda: ir.slice_axis(x, axis, start, x.shape[axis], int(random.integers(1, 3))),
        lambda: ir.concat([-x, x], axis),
        lambda: ir.reverse(x, [axis]),
    ]
    return moves[random.integers(len(moves))]()


def test_random_chains_of_moves_keep_their_results():
    random = np.random.default_rng(0)

    def chain(x):
        for _ in range(6):
            x = _random_move(x, random)
        return x

    optimized(lambda x: [chain(x) for _ in range(400)], (2, 1, 3))
