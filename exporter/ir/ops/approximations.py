"""Expansions of the elementary functions that some targets lack, each to nearly full precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..graph import OPS, Value
from ..types import DType
from . import elementwise as e
from .shape import convert, full_like


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, dtype: DType) -> tuple[float, ...]:
    """Power-series coefficients, on the interval mapped to [-1, 1], of a Chebyshev interpolant."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), 48, (low, high)).coef
    noise = max(float(dtype.finfo.eps) / 8, 1e-15) * np.abs(series).max()
    length = next((n for n in range(2, len(series)) if np.abs(series[n : n + 2]).max() < noise), len(series))
    return tuple(map(float, np.polynomial.chebyshev.cheb2poly(series[:length])))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first."""
    result = full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def approximate(x: Value, function: Callable[[float], float], low: float, high: float) -> Value:
    """A function that is smooth on [low, high], as a polynomial that is long enough for x's dtype."""
    unit = x * (2 / (high - low)) - (high + low) / (high - low)
    return polynomial(unit, _fit(function, low, high, x.dtype))


def _expansion(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        def expand(*operands: Value) -> Value:
            dtype = operands[0].dtype
            return convert(function(*(convert(operand, dtype.accumulator) for operand in operands)), dtype)

        OPS[name].expand = expand
        return function

    return register


@_expansion("rsqrt")
def _rsqrt(x: Value) -> Value:
    return 1 / e.sqrt(x)


@_expansion("tan")
def _tan(x: Value) -> Value:
    return e.sin(x) / e.cos(x)


@_expansion("logistic")
def _logistic(x: Value) -> Value:
    return 1 / (e.exp(-x) + 1)


@_expansion("tanh")
def _tanh(x: Value) -> Value:
    grown = e.expm1(e.clamp(x, -20, 20) * 2)
    return grown / (grown + 2)


def _expm1_over_x(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


@_expansion("expm1")
def _expm1(x: Value) -> Value:
    return e.select(e.abs_(x) < 0.5, x * approximate(x, _expm1_over_x, -0.5, 0.5), e.exp(x) - 1)


def _log1p_over_x(x: float) -> float:
    return math.log1p(x) / x if x else 1.0


@_expansion("log1p")
def _log1p(x: Value) -> Value:
    return e.select(e.abs_(x) < 0.4, x * approximate(x, _log1p_over_x, -0.4, 0.4), e.log(x + 1))


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(t: float) -> float:
    import scipy.special

    return float(scipy.special.erfcx(3 / t - 3)) / t


def _erf_near_zero(x: Value) -> Value:
    return x * approximate(x * x, _erf_over_x, 0.0, 1.0)


def _erfc_from_one(x: Value) -> Value:
    t = 3 / (x + 3)
    return e.exp(-(x * x)) * t * approximate(t, _scaled_erfc, 0.0, 0.75)


@_expansion("erf")
def _erf(x: Value) -> Value:
    far = 1 - _erfc_from_one(e.abs_(x))
    return e.select(e.abs_(x) < 1, _erf_near_zero(x), e.select(x < 0, -far, far))


@_expansion("erfc")
def _erfc(x: Value) -> Value:
    far = _erfc_from_one(e.abs_(x))
    return e.select(e.abs_(x) < 1, 1 - _erf_near_zero(x), e.select(x < 0, 2 - far, far))


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


@_expansion("atan2")
def _atan2(y: Value, x: Value) -> Value:
    rise, run = e.abs_(y), e.abs_(x)
    ratio = e.minimum(rise, run) / e.maximum(rise, run)
    ratio = e.select(e.eq(rise, run), convert(rise > 0, y.dtype), ratio)  # 0/0 and inf/inf
    angle = ratio * approximate(ratio * ratio, _atan_over_x, 0.0, 1.0)
    angle = e.select(rise > run, math.pi / 2 - angle, angle)
    angle = e.select(e.sign_bit(x), math.pi - angle, angle)
    return e.select(e.sign_bit(y), -angle, angle)
