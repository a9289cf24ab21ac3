"""Operators on the floating-point format itself."""

from __future__ import annotations

import math

import numpy as np

from exporter import ir
from exporter.frontend.lowering.promotion import widen
from exporter.frontend.lowering.registry import aten, prims, rule, widened
from exporter.ir import DType, TensorType, Value

_SAME_WIDTH = {16: DType.I16, 32: DType.I32, 64: DType.I64}


def _scaled_by_power_of_two(x: Value, exponent: Value) -> Value:
    """Exact, unlike `pow`. In three steps, as the whole power may not be a finite number."""
    limit = int(x.dtype.finfo.maxexp) - 2
    table = ir.constant(np.ldexp(1.0, np.arange(-limit, limit + 1)), x.dtype)
    exponent = ir.clamp(ir.convert(exponent, DType.I64), -3 * limit, 3 * limit)
    for parts in (3, 2, 1):
        step = exponent / parts
        x, exponent = x * ir.take(table, step + limit), exponent - step
    return x


@widened(aten.frexp.Tensor, prims.frexp)
def frexp(x: Value) -> tuple[Value, Value]:
    ordinary = (ir.abs_(x) > 0) & (ir.abs_(x) < math.inf)
    guess = ir.convert(ir.round_(ir.log(ir.abs_(ir.select(ordinary, x, 1))) / math.log(2)), DType.I32)
    scaled = _scaled_by_power_of_two(x, -guess)
    halve = ordinary & (ir.abs_(scaled) >= 1)
    return ir.select(halve, scaled * 0.5, scaled), guess + ir.convert(halve, DType.I32)


@widened(aten.ldexp.Tensor)
def ldexp(x: Value, exponent: Value, *, out: TensorType) -> Value:
    if x.dtype.is_float and not exponent.dtype.is_float:
        return _scaled_by_power_of_two(x, exponent)
    dtype = out.dtype.accumulator
    return ir.convert(x, dtype) * ir.pow_(2, ir.convert(exponent, dtype))


@rule(aten.nextafter, prims.nextafter)
def nextafter(x: Value, goal: Value, *, out: TensorType) -> Value:
    x, goal = ir.broadcast_all(ir.convert(x, out.dtype), ir.convert(goal, out.dtype))
    here, there, bits = widen(x), widen(goal), ir.bitcast(x, _SAME_WIDTH[x.dtype.bits])
    moved = ir.bitcast(ir.select(ir.eq(here < there, here > 0), bits + 1, bits - 1), x.dtype)
    least = float(x.dtype.finfo.smallest_subnormal)
    moved = ir.select(ir.eq(here, 0), ir.select(there > 0, ir.full_like(x, least), -least), moved)
    return ir.select(ir.is_nan(here) | ir.is_nan(there), math.nan, ir.select(ir.eq(here, there), goal, moved))
