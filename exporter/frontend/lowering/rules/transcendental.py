"""Inverse trigonometric and hyperbolic functions, and others that must avoid overflow or cancellation."""

from __future__ import annotations

import math

from exporter import ir
from exporter.frontend.lowering.registry import aten, pointwise, prims
from exporter.ir import Value

# Beyond this, x * x + 1 is x * x.
_HUGE = 2.0**28


@pointwise(aten.copysign)
def copysign(x: Value, sign: Value) -> Value:
    return ir.select(ir.stored_sign(sign), -ir.abs_(x), ir.abs_(x))


def odd(x: Value, of_magnitude: Value) -> Value:
    """An odd function, from its value at the magnitude of x."""
    return ir.select(x < 0, -of_magnitude, of_magnitude)


@pointwise(aten.atan, prims.atan)
def atan(x: Value) -> Value:
    return ir.atan2(x, 1)


@pointwise(aten.asin, prims.asin)
def asin(x: Value) -> Value:
    return ir.atan2(x, ir.sqrt((1 - x) * (1 + x)))


@pointwise(aten.acos, prims.acos)
def acos(x: Value) -> Value:
    return ir.atan2(ir.sqrt((1 - x) * (1 + x)), x)


def _half_exp(x: Value) -> Value:
    root = ir.exp(x * 0.5)
    return root * 0.5 * root


@pointwise(aten.sinh, prims.sinh)
def sinh(x: Value) -> Value:
    size = ir.abs_(x)
    grown = ir.expm1(size)
    return odd(x, ir.select(size < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(size)))


@pointwise(aten.cosh, prims.cosh)
def cosh(x: Value) -> Value:
    size = ir.abs_(x)
    grown = ir.exp(size)
    return ir.select(size < 20, (grown + 1 / grown) * 0.5, _half_exp(size))


@pointwise(aten.asinh, prims.asinh)
def asinh(x: Value) -> Value:
    size = ir.abs_(x)
    near = ir.log1p(size + x * x / (ir.sqrt(x * x + 1) + 1))
    return odd(x, ir.select(size < _HUGE, near, ir.log(size) + math.log(2)))


@pointwise(aten.acosh, prims.acosh)
def acosh(x: Value) -> Value:
    near = ir.log1p(x - 1 + ir.sqrt(x - 1) * ir.sqrt(x + 1))
    return ir.select(x < _HUGE, near, ir.log(x) + math.log(2))


@pointwise(aten.atanh, prims.atanh)
def atanh(x: Value) -> Value:
    size = ir.abs_(x)
    return odd(x, ir.log1p(size * 2 / (1 - size)) * 0.5)


@pointwise(aten.hypot, prims.hypot)
def hypot(a: Value, b: Value) -> Value:
    large, small = ir.maximum(ir.abs_(a), ir.abs_(b)), ir.minimum(ir.abs_(a), ir.abs_(b))
    ratio = ir.select(ir.eq(large, 0), 0, small / large)
    return ir.select(ir.is_inf(a) | ir.is_inf(b), math.inf, large * ir.sqrt(ratio * ratio + 1))


@pointwise(aten.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    gap = ir.select(ir.eq(a, b), 0, ir.abs_(a - b))  # Equal infinities have no difference.
    return ir.maximum(a, b) + ir.log1p(ir.exp(-gap))


@pointwise(prims.cbrt)
def cbrt(x: Value) -> Value:
    return odd(x, ir.pow_(ir.abs_(x), 1 / 3))


@pointwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)
def sine_over_x(x: Value) -> Value:
    return ir.select(ir.is_inf(x), 0, ir.select(ir.eq(x, 0), 1, ir.sin(x) / x))


@pointwise(aten.angle)
def angle(x: Value) -> Value:
    return ir.select(ir.is_nan(x), x, ir.convert(x < 0, x.dtype) * math.pi)
