"""Elementwise arithmetic and the elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, pointwise, prims, widened
from exporter.frontend.lowering.validation import checked_divisor
from exporter.ir import DType, TensorType, Value

_DIRECT = {
    "abs": ir.abs_, "neg": ir.neg, "exp": ir.exp, "expm1": ir.expm1, "log": ir.log, "log1p": ir.log1p,
    "sqrt": ir.sqrt, "rsqrt": ir.rsqrt, "sin": ir.sin, "cos": ir.cos, "tan": ir.tan, "tanh": ir.tanh,
    "erf": ir.erf, "erfc": ir.erfc, "atan2": ir.atan2,
    "maximum": ir.maximum, "minimum": ir.minimum,
}  # fmt: skip
for _name, _builder in _DIRECT.items():
    pointwise(getattr(aten, _name), getattr(prims, _name))(_builder)
pointwise(aten.sigmoid)(ir.logistic)
pointwise(aten.clamp_min)(ir.maximum)
pointwise(aten.clamp_max)(ir.minimum)
pointwise(prims.div)(ir.div)


def _rounded(operand: Any, out: TensorType) -> Value:
    return numeric(widen(ir.as_value(operand, out.dtype)))


def _factor(operand: Any, out: TensorType) -> Value:
    """A half type is multiplied or divided by a single number without rounding that number first."""
    if isinstance(operand, Value) and operand.numel != 1:
        return _rounded(operand, out)
    return numeric(ir.as_value(operand, out.dtype.accumulator))


widened(aten.mul, prims.mul)(lambda a, b, out: _rounded(a, out) * _factor(b, out))


def _remainder(divide: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lower(a: ir.Operand, b: ir.Operand, *, out: TensorType) -> Value:
        dividend = _rounded(a, out)
        return divide(dividend, checked_divisor(dividend, _rounded(b, out)))

    return lower


widened(aten.fmod, prims.fmod)(_remainder(ir.rem))
widened(aten.remainder, prims.remainder)(_remainder(ir.modulo))


def _rounding(round_float: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: round_float(x) if x.dtype.is_float else x


pointwise(aten.floor, prims.floor)(_rounding(ir.floor))
pointwise(aten.ceil, prims.ceil)(_rounding(ir.ceil))
pointwise(aten.trunc, prims.trunc)(_rounding(ir.trunc))
pointwise(aten.round.default, prims.round)(_rounding(ir.round_))


@pointwise(aten.round.decimals)
def round_decimals(x: Value, *, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    return ir.round_(x * scale) / scale if decimals >= 0 else ir.round_(x / scale) * scale


def scaled(x: Value, factor: Any) -> Value:
    return x if isinstance(factor, (int, float)) and factor == 1 else x * ir.as_value(factor, x.dtype)


@pointwise(aten.add, prims.add)
def add(a: Value, b: Value, alpha: Any = 1) -> Value:
    return a + scaled(b, alpha)


@pointwise(aten.sub, prims.sub)
def sub(a: Value, b: Value, alpha: Any = 1) -> Value:
    return a - scaled(b, alpha)


@pointwise(aten.rsub)
def rsub(a: Value, b: Value, alpha: Any = 1) -> Value:
    return b - scaled(a, alpha)


@widened(aten.div)
def div(a: Any, b: Any, *, rounding_mode: str | None = None, out: TensorType) -> Value:
    a = _rounded(a, out)
    b = checked_divisor(a, _factor(b, out))
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode and a.dtype.is_float:
        return ir.trunc(a / b if b.numel == 1 else _rounded(a / b, out))
    return a / b


widened(aten.floor_divide)(lambda a, b, out: div(a, b, rounding_mode="floor", out=out))


def _floor_divide(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return ir.floor_divide(a, b)
    # As in Python: the remainder is exact, while a / b may round up to a whole number.
    left = ir.rem(a, b)
    quotient = ir.round_((a - left) / b)
    quotient = ir.select(ir.ne(left, 0) & ir.ne(left < 0, b < 0), quotient - 1, quotient)
    return ir.select(ir.eq(b, 0), a / b, quotient)


@pointwise(aten.reciprocal, prims.reciprocal)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.sign, aten.sgn, prims.sign)
def sign(x: Value) -> Value:
    return ir.convert(x > 0, x.dtype) - ir.convert(x < 0, x.dtype)


@pointwise(aten.clamp)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else ir.maximum(x, low)
    return x if high is None else ir.minimum(x, high)


@pointwise(aten.addcmul)
def addcmul(x: Value, a: Value, b: Value, *, value: Any) -> Value:
    return x + scaled(a, value) * b


@pointwise(aten.addcdiv)
def addcdiv(x: Value, a: Value, b: Value, *, value: Any) -> Value:
    return x + scaled(a, value) / b


@pointwise(aten.lerp)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    gap = end - start
    return ir.select(ir.abs_(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


_FIXED_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: ir.full_like(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ir.sqrt,
    -0.5: ir.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise(aten.pow.Tensor_Scalar)
def power_by_number(x: Value, exponent: Value, *, site: Site) -> Value:
    number = site.node.args[1]
    if x.dtype.is_integer:
        is_natural = ir.constant(number >= 0) if isinstance(number, int) else exponent >= 0
        ir.require(is_natural, "an integer is raised to a negative power")
    shortcut = _FIXED_POWERS.get(number) if isinstance(number, (int, float)) else None
    return shortcut(x) if shortcut else power(x, exponent)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow)
def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        return ir.pow_(base, exponent)
    odd = ir.ne(exponent & 1, 0)
    reciprocal_power = ir.select(ir.eq(ir.abs_(base), 1), ir.select(odd, base, 1), 0)
    result, square = ir.select(odd, base, 1), base
    for bit in range(1, base.dtype.bits - (base.dtype is not DType.U8)):
        square = square * square
        result = ir.select(ir.ne(exponent & (1 << bit), 0), result * square, result)
    return ir.select(exponent < 0, reciprocal_power, result)


@pointwise(aten.log2, prims.log2)
def log2(x: Value) -> Value:
    return ir.log(x) / math.log(2)


@pointwise(aten.log10, prims.log10)
def log10(x: Value) -> Value:
    return ir.log(x) / math.log(10)


@pointwise(aten.exp2, prims.exp2)
def exp2(x: Value) -> Value:
    return ir.pow_(2, x)


@pointwise(aten.fmax, prims.fmax)
def fmax(a: Value, b: Value) -> Value:
    return ir.select((a > b) | ir.is_nan(b), a, b)


@pointwise(aten.fmin, prims.fmin)
def fmin(a: Value, b: Value) -> Value:
    return ir.select((a < b) | ir.is_nan(b), a, b)


@pointwise(aten.gcd, prims.gcd)
def gcd(a: Value, b: Value) -> Value:
    def step(a: Value, b: Value) -> list[Value]:
        done = ir.eq(b, 0)
        return [ir.select(done, a, b), ir.rem(a, ir.select(done, 1, b))]

    return ir.while_loop(lambda a, b: ir.reduce_any(b), step, ir.broadcast_all(ir.abs_(a), ir.abs_(b)))[0]
