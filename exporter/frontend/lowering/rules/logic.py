"""Comparisons, selection, and logical and bitwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, promote, widen
from exporter.frontend.lowering.registry import aten, pointwise, prims, rule
from exporter.frontend.lowering.validation import checked_fill
from exporter.ir import DType, TensorType, Value


def _comparison(compare: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: compare(*(numeric(widen(operand)) for operand in promote(a, b)))


def _logical(combine: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: combine(*(ir.convert(operand, DType.BOOL) for operand in operands))


def _bitwise(combine: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, out: combine(*(ir.as_value(operand, out.dtype) for operand in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(getattr(aten, _name), getattr(prims, _name))(_comparison(getattr(ir, _name)))
for _name, _builder in {"and": ir.and_, "or": ir.or_, "xor": ir.xor, "not": ir.not_}.items():
    rule(getattr(aten, f"logical_{_name}"))(_logical(_builder))
    rule(getattr(aten, f"bitwise_{_name}"), getattr(prims, f"bitwise_{_name}"))(_bitwise(_builder))


def _shift_fits(amount: Value) -> Value:
    return (amount >= 0) & (amount < amount.dtype.bits)


@pointwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def shift_left(x: Value, amount: Value) -> Value:
    return ir.select(_shift_fits(amount), ir.shift_left(x, amount & (x.dtype.bits - 1)), 0)


@pointwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def shift_right(x: Value, amount: Value) -> Value:
    shifted = ir.shift_right(x, ir.select(_shift_fits(amount), amount, x.dtype.bits - 1))
    return ir.select(_shift_fits(amount), shifted, 0) if x.dtype is DType.U8 else shifted


@rule(aten.where.self, prims.where)
def where(condition: Value, a: Any, b: Any, *, out: TensorType) -> Value:
    return ir.select(ir.convert(condition, DType.BOOL), ir.as_value(a, out.dtype), ir.as_value(b, out.dtype))


@rule(aten.masked_fill)
def masked_fill(x: Value, mask: Value, fill: Any) -> Value:
    return ir.select(mask, checked_fill(fill, x.dtype), x)


@rule(aten.isnan)
def isnan(x: Value) -> Value:
    return ir.is_nan(widen(x))


@rule(aten.isinf)
def isinf(x: Value) -> Value:
    return ir.is_inf(widen(x)) if x.dtype.is_float else ir.full(x.shape, False, DType.BOOL)


@rule(prims.isfinite)
def isfinite(x: Value) -> Value:
    return ir.abs_(widen(x)) < math.inf


@rule(aten.signbit, prims.signbit)
def signbit(x: Value) -> Value:
    return ir.stored_sign(numeric(widen(x)))
