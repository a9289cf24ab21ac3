"""Places where ONNX Runtime's kernels or its optimiser depart from the IR, or once did."""

import functools

import numpy as np
import pytest

from exporter import ir
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets import ir_cases
from tests.exporter.targets.ir_cases import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    INF,
    NAN,
    U8,
    Case,
    given,
    rand,
)

PADDED = ((1, 1), (1, 1))


def check(function, *inputs, exact=False):
    case = Case("case", function, inputs, exact)
    ir_cases.check(get_target("onnx"), get_runtime(None, "onnx"), [case], {"threads": "2"})


def weights(*shape):
    return ir.constant(np.random.default_rng(1).standard_normal(shape), F32)


def spoiled(*shape, dtype=F32, share=0.03, by=(NAN, INF, -INF)):
    """Values with many ties, and some special ones."""
    random = np.random.default_rng(2)
    values = random.standard_normal(shape).round(1)
    return given(np.where(random.random(shape) < share, random.choice(by, shape), values), dtype)


@pytest.mark.parametrize("channels", [3, 16])
def test_nan_survives_fused_activations_and_pooling(channels):
    def function(x):
        filtered = [ir.conv(x, weights(channels, channels, k, k), padding=PADDED) for k in (1, 2, 3)]
        pooled = ir.max_pool(ir.maximum(filtered[0], 0), (3, 3), (2, 2), PADDED)
        return pooled, ir.maximum(filtered[1], 0), ir.clamp(filtered[2], 0, 6)

    check(function, spoiled(1, channels, 9, 9, share=0.01, by=(NAN,)))


@pytest.mark.parametrize("shape", [(1, 16, 7, 8), (1, 2, 9), (1, 2, 4, 5, 4)])
@pytest.mark.parametrize("by", [(NAN, INF, 1), (-INF, float(np.finfo(np.float32).min))])
def test_max_pool_keeps_special_values(shape, by):
    n = len(shape) - 2
    geometries = [((3,) * n, (2,) * n, ((1, 1),) * n), ((2,) * n, (), ((0, 1),) * n, (2,) * n), (shape[2:],)]

    def function(x):
        pools = (ir.max_pool, ir.max_pool_indices, lambda x, *it: ir.max_pool(ir.maximum(x, 0), *it))
        return [pool(x, *geometry) for pool in pools for geometry in geometries]

    check(function, spoiled(*shape, share=0.1 if NAN in by else 0.8, by=by))


def test_zero_padding_is_not_merged_into_a_pool():
    check(lambda x: ir.max_pool(ir.pad_spatial(x, PADDED), (2, 2)), given(-np.ones((1, 2, 4, 4))))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_nan_wins_extremes_and_ties_keep_their_order(dtype):
    extremes = (ir.reduce_max, ir.reduce_min, ir.argmax, ir.argmin)
    check(lambda x: [f(x, axis) for f in extremes for axis in range(3)], spoiled(9, 17, 33, dtype=dtype))
    check(
        lambda x: [part for k in (1, 5, 200) for top in (True, False) for part in ir.top_k(x, 1, k, top)],
        spoiled(5, 200, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_tail_of_the_logistic_is_accurate(dtype):
    check(lambda x: ir.log(ir.logistic(x)), given([-80, -20, -5], dtype))


def test_select_keeps_the_sign_of_zero():
    check(
        lambda x, y: [ir.select(x < y, x, y), ir.select(x < 1, x, 0), ir.select(x < 1, -0.0, y), ir.trunc(x)],
        given([-0.0, 1, -0.0, -0.5, -2]),
        given([1, -0.0, -0.0, NAN, -0.0]),
        exact=True,
    )


def test_a_residual_with_a_large_mean_is_normalised_accurately():
    values = np.tile([-1.0, 1.0, -0.25, 0.25], (2, 3, 16))
    inputs = given(values), given(np.full(values.shape, 1024))
    check(lambda x, y: ir.layer_norm(x + y, weights(64), weights(64), 1e-5), *inputs)


def test_long_sums_are_accurate():
    check(
        lambda x: [ir.reduce_sum(x, 0), ir.reduce_mean(x), ir.cumsum(x, 0)], given(np.full((90_000, 2), 0.1))
    )


def test_lossy_casts_are_kept():
    chains = [(F16, F32), (BF16, F32), (I32, F32), (BOOL, F32), (I64, I8, F32), (I32, U8, I64)]
    check(lambda x: [functools.reduce(ir.convert, it, x) * 3 for it in chains], given([1.2345, -3.5, 40001]))
    check(lambda x, y: (x + y) - x, given([2048], F16), given([0.5], F16), exact=True)


def test_large_integers_stay_exact():
    random = np.random.default_rng(3)
    reductions = (ir.reduce_max, ir.reduce_min, ir.reduce_sum, ir.reduce_prod)
    check(
        lambda x, y: [
            *(f(x, axis) for f in reductions for axis in (0, 1, None)),
            ir.rem(x, y),
            ir.maximum(x, y),
        ],
        given(random.integers(-(2**63), 2**63 - 1, (9, 33)) >> random.integers(0, 40, (9, 33)), I64),
        given(random.integers(2**31, 2**32, (9, 33)), I64),
    )


@pytest.mark.parametrize("dtype", [I8, I32, I64])
def test_integer_division_never_traps(dtype):
    check(
        lambda x, y: [ir.select(ir.eq(y, 0), 5, result) for result in (x / y, ir.rem(x, y), x / -1)],
        given([dtype.lowest, 7, 7], dtype),
        given([-1, -1, 0], dtype),
    )


@pytest.mark.parametrize("dtype", [F32, I64, U8])
def test_tensors_that_are_empty_only_at_run_time(dtype):
    def function(whole):
        x = whole[1:]
        reductions = (ir.reduce_sum, ir.reduce_max, ir.reduce_min, ir.reduce_prod)
        return [
            *(f(x, axes) for f in reductions for axes in (0, 1, (0, 2))),
            *ir.sort(x, 0),
            ir.reverse(x, [0, 1]),
            ir.reshape(x, (3, x.shape[0], 2)),
            ir.swap_axes(x[:, 0]) @ x[:, 1],
            x + whole[:1],
        ]

    check(function, rand("n", 2, 3, dtype=dtype))


def test_a_fully_masked_attention_row_is_zero_and_a_finite_mask_is_not_one():
    lowest = np.finfo(np.float32).min
    bias = given([[-INF, -INF, -INF], [lowest, lowest, lowest], [lowest, -INF, -INF], [0, NAN, -INF]])
    heads = rand(1, 2, 4, 5), rand(1, 2, 3, 5), rand(1, 2, 3, 5)
    check(lambda q, k, v, bias: ir.attention(q, k, v, bias, 0.5), *heads, bias)


@pytest.mark.parametrize("channels", [2, 16])
def test_resize(channels):
    def function(x):
        x = ir.conv(x, weights(channels, channels, 1, 1))
        rows, columns = x.shape[2:]
        sizes = [(rows * 2, columns * 2), (rows * 7, columns * 3), (rows, columns * 41)]
        return [
            *(ir.resize(x, size, "nearest") for size in sizes),
            *(
                ir.resize(x, size, "linear", it)
                for size in (*sizes[:2], (1, 9), (2, 3))
                for it in (False, True)
            ),
            ir.resize(x[:, :, 0], [columns * 3], "nearest"),
        ]

    check(function, rand(2, channels, 3, 7))
    check(function, rand("n", channels, 3, "m"))
    check(function, spoiled(1, channels, 5, 6, share=0.01, by=(NAN,)))


def test_a_size_that_a_loop_test_finds_is_new_in_every_turn():
    def several_positive(x):
        return ir.constant(ir.nonzero(x > 0).shape[0]) > 1

    def bounded(x, turns):
        return several_positive(x) & (turns < 9)

    check(
        lambda x, turns: ir.while_loop(bounded, lambda x, n: [x - 1, n + 1], [x, turns]),
        given([1, 3, 5]),
        given(0, I64),
    )
