"""The gamma function's relatives: lgamma, polygamma, zeta and the incomplete gamma ratios."""

from __future__ import annotations

import math
import sys
from typing import Any

from exporter import ir
from exporter.frontend.lowering.fitting import special
from exporter.frontend.lowering.registry import aten, pointwise, prims, widened
from exporter.ir import DType, TensorType, Value

# The asymptotic series hold from here on.
_LARGE = 8
_DIGAMMA_ROOT = 1.4616321449683623


def _bernoulli(dtype: DType) -> list[tuple[int, float]]:
    """The even Bernoulli numbers with their indices, as many as the dtype needs."""
    count = 18 if dtype is DType.F64 else 8
    return [(n, float(number)) for n, number in enumerate(special("bernoulli", count)) if n and n % 2 == 0]


def _lgamma_without_roots(log_x: float) -> float:
    x = math.exp(log_x)
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _digamma_without_root(log_x: float) -> float:
    x = math.exp(log_x)
    return float(special("digamma", x)) / (x - _DIGAMMA_ROOT)


def _positive_lgamma(x: Value) -> Value:
    small = x < 1
    place = ir.select(small, ir.log1p(x), ir.log(x))
    near = ir.approximate(place, _lgamma_without_roots, 0.0, math.log(_LARGE)) * (x - 1)
    near = ir.select(small, near * x - ir.log(x), near * (x - 2))
    series = ir.polynomial(1 / (x * x), [number / (n * (n - 1)) for n, number in _bernoulli(x.dtype)])
    far = (x - 0.5) * (ir.log(x) - 1) + (math.log(math.tau) - 1) / 2 + series / x
    return ir.select(x < _LARGE, near, far)


def _angle(x: Value) -> Value:
    """Pi times x, less whole multiples of pi, which are taken out exactly."""
    return (x - ir.round_(x)) * math.pi


@pointwise(aten.lgamma, prims.lgamma)
def lgamma(x: Value) -> Value:
    positive = _positive_lgamma(ir.select(x < 0, 1 - x, x))
    reflected = math.log(math.pi) - ir.log(ir.abs_(ir.sin(_angle(x)))) - positive
    return ir.select(ir.is_inf(x), math.inf, ir.select(x < 0, reflected, positive))


@pointwise(aten.digamma, prims.digamma)
def digamma(x: Value) -> Value:
    y = ir.select(x < 0, 1 - x, x)
    shifted = ir.select(y < 1, y + 1, y)
    near = ir.approximate(ir.log(shifted), _digamma_without_root, 0.0, math.log(_LARGE))
    near = near * (shifted - _DIGAMMA_ROOT) - ir.select(y < 1, 1 / y, 0)
    square = 1 / (y * y)
    far = (
        ir.log(y)
        - 0.5 / y
        - square * ir.polynomial(square, [number / n for n, number in _bernoulli(x.dtype)])
    )
    positive = ir.select(y < _LARGE, near, far)
    reflected = ir.select(ir.eq(x, ir.floor(x)), math.nan, positive - math.pi / ir.tan(_angle(x)))
    return ir.select(x < 0, reflected, positive)


def _positive_zeta(s: Value, q: Value) -> Value:
    """Some terms of the sum, and the Euler-Maclaurin formula for the rest."""
    head = ir.reduce_sum(ir.pow_(q[..., None] + ir.iota(_LARGE + 1, q.dtype), -s[..., None]), -1)
    start = q + (_LARGE + 1)
    series, rising = 1 / (s - 1) + 0.5 / start, s / (start * start)
    for n, number in _bernoulli(s.dtype):
        series = series + rising * (number / math.factorial(n))
        rising = rising * (s + (n - 1)) * (s + n) / (start * start)
    scale = ir.pow_(start, 1 - s)
    return head + ir.select(ir.eq(scale, 0), 0, scale * series)


@pointwise(aten.special_zeta, prims.zeta)
def zeta(s: Value, q: Value) -> Value:
    s, q = ir.broadcast_all(s, q)
    # For q < 0 the terms with a negative base are a difference of two more such sums.
    part = q - ir.floor(q)
    starts = ir.stack([ir.select(q > 0, q, part), ir.ceil(q) - q, 1 - q], 0)
    sums = _positive_zeta(s, starts)
    below = ir.select(ir.eq(ir.rem(s, 2), 0), sums[1] - sums[2], sums[2] - sums[1])
    negative = ir.select(ir.eq(s, ir.floor(s)), sums[0] + below, math.nan)
    result = ir.select(q <= 0, ir.select(ir.eq(q, ir.floor(q)), math.inf, negative), sums[0])
    result = ir.select(ir.is_inf(s) & (q < 1), math.inf, result)
    # As in PyTorch, whose series multiplies a vanished term by 23 factors of s, in float64.
    result = ir.select(
        ir.eq(q, math.inf) | ((s > sys.float_info.max ** (1 / 23)) & (q > 1)), math.nan, result
    )
    return ir.select(ir.eq(s, 1), math.inf, ir.select(s < 1, math.nan, result))


def _trigamma(x: Value) -> Value:
    """As in PyTorch, the series is short for float64, and the poles below zero are large but finite."""
    y = ir.select(x < 0.5, 1 - x, x)
    bases, inverse = y[..., None] + ir.iota(6, x.dtype), 1 / (y + 6)
    tail = inverse * ir.polynomial(inverse, [1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42])
    positive, wave = ir.reduce_sum(1 / (bases * bases), -1) + tail, ir.sin(x * math.pi)
    return ir.select(x < 0.5, math.pi**2 / (wave * wave) - positive, positive)


@widened(aten.polygamma.default)
def polygamma(order: int, x: Value, *, out: TensorType) -> Value:
    x = ir.convert(x, out.dtype.accumulator)
    if order == 0:
        return digamma(x)
    if order == 1:
        return _trigamma(x)
    return zeta(ir.constant(order + 1, x.dtype), x) * float(
        special("gamma", order + 1) * (1 if order % 2 else -1)
    )


# From here on the series take too many steps, and the uniform expansion's first term is exact enough.
_HUGE_SHAPE = 1e5


def _gamma_series(a: Value, x: Value) -> Value:
    """For x < a + 1: the lower ratio, over its leading factor."""

    def step(total: Value, term: Value, n: Value, x: Value) -> list[Value]:
        term = term * x / (n + 1)
        return [total + term, term, n + 1]

    return ir.while_loop(
        lambda total, term, *_: ir.reduce_any(term > total * 1e-16), step, [1 / a, 1 / a, a], [x]
    )[0]


def _gamma_fraction(a: Value, x: Value) -> Value:
    """For x >= a + 1: the upper ratio over its leading factor, as a continued fraction by Lentz's method."""

    def step(value: Value, c: Value, d: Value, n: Value, a: Value, x: Value) -> list[Value]:
        top, bottom = n * (a - n), x - a + (n * 2 + 1)
        c, d = bottom + top / c, 1 / (bottom + top * d)
        return [value * c * d, c, d, n + 1]

    def unsettled(_: Value, c: Value, d: Value, n: Value, *__: Value) -> Value:
        return ir.reduce_any(ir.abs_(c * d - 1) > 1e-14) & (n < 5000)

    first = 1 / (x - a + 1)
    return ir.while_loop(
        unsettled, step, [first, ir.full_like(x, 1e300), first, ir.constant(1, x.dtype)], [a, x]
    )[0]


def _uniform_expansion(a: Value, x: Value, upper: bool) -> Value:
    excess = (x - a) / a
    close = ir.abs_(excess) < 1e-3
    eta = excess * ir.select(
        close,
        ir.polynomial(excess, [1, -1 / 3, 7 / 36, -73 / 540]),
        ir.sqrt((excess - ir.log1p(excess)) * 2) / ir.abs_(excess),
    )
    first = ir.select(close, ir.polynomial(eta, [-1 / 3, 1 / 12, -2 / 135]), 1 / excess - 1 / eta)
    rest = ir.exp(a * eta * eta * -0.5) / ir.sqrt(a * math.tau) * first
    sign = 1 if upper else -1
    return ir.erfc(eta * ir.sqrt(a / 2) * sign) / 2 + rest * sign


def _incomplete(upper: bool) -> Any:
    def lower(a: Value, x: Value) -> Value:
        # In float32, the leading factor's exponent would lose most of its digits.
        a, x = (ir.convert(operand, DType.F64) for operand in ir.broadcast_all(a, x))
        usual, below = (a > 0) & (a < _HUGE_SHAPE) & (x > 0) & (x < math.inf), x < a + 1
        series = _gamma_series(ir.select(usual, a, 1), ir.select(usual & below, x, 0))
        fraction = _gamma_fraction(ir.select(usual & ~below, a, 1), ir.select(usual & ~below, x, 2))
        ratio = ir.exp(a * ir.log(x) - x - _positive_lgamma(a)) * ir.select(below, series, fraction)
        result = ir.select(ir.eq(below, upper), 1 - ratio, ratio)
        result = ir.select(usual, result, _uniform_expansion(a, x, upper))
        none, everything = ir.eq(x, 0) | ir.is_inf(a), (ir.eq(a, 0) & (x > 0)) | ir.is_inf(x)
        result = ir.select(none, int(upper), ir.select(everything, int(not upper), result))
        undefined = (a < 0) | (x < 0) | (ir.eq(a, 0) & ~(x > 0)) | (ir.is_inf(a) & ir.is_inf(x))
        return ir.select(undefined, math.nan, result)

    return lower


pointwise(aten.igamma, prims.igamma)(_incomplete(upper=False))
pointwise(aten.igammac, prims.igammac)(_incomplete(upper=True))
