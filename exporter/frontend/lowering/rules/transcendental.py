"""Inverse trigonometric and hyperbolic functions, and others that must avoid overflow or cancellation."""

from __future__ import annotations

import math

from exporter import ir
from exporter.frontend.lowering.registry import aten, pointwise, prims
from exporter.ir import Value
from exporter.ir.ops import formulas


@pointwise(aten.copysign)
def copysign(x: Value, sign: Value) -> Value:
    return ir.select(ir.stored_sign(sign), -ir.abs_(x), ir.abs_(x))


for _name in ("atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    pointwise(getattr(aten, _name), getattr(prims, _name))(getattr(formulas, _name))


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
    return formulas.odd(x, ir.pow_(ir.abs_(x), 1 / 3))


@pointwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)
def sine_over_x(x: Value) -> Value:
    return ir.select(ir.is_inf(x), 0, ir.select(ir.eq(x, 0), 1, ir.sin(x) / x))


@pointwise(aten.angle)
def angle(x: Value) -> Value:
    return ir.select(ir.is_nan(x), x, ir.convert(x < 0, x.dtype) * math.pi)
