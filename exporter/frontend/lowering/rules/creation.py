"""Operators that make, copy or convert a tensor."""

from __future__ import annotations

from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, prims, rule
from exporter.ir import DType, Size, TensorType, Value


@rule(
    aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.clone, aten.lift_fresh,
    aten.lift_fresh_copy, aten._lazy_clone, prims.view_of, prims.clone, prims.copy_strided,
)  # fmt: skip
def identity(x: Value, *_: Any) -> Value:
    return x


@rule(aten._to_copy, prims.convert_element_type, prims.device_put)
def to_dtype(x: Any, *_: Any, out: TensorType) -> Value:
    return ir.as_value(x, out.dtype)


@rule(aten.copy, aten.fill, aten.full, aten.full_like, prims.fill, prims.full, prims.full_like)
def fill(_: Any, source: Any, *__: Any, out: TensorType) -> Value:
    return ir.full(out.shape, source, out.dtype)


@rule(aten.new_full)
def new_full(_: Value, __: Any, source: Any, *, out: TensorType) -> Value:
    return ir.full(out.shape, source, out.dtype)


@rule(aten.scalar_tensor, prims.scalar_tensor)
def scalar_tensor(number: Any, *, out: TensorType) -> Value:
    return ir.as_value(number, out.dtype)


# Memory that PyTorch leaves uninitialised is zero here.
@rule(
    aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor, aten.empty,
    aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted,
    prims.empty_strided, prims.empty, prims.empty_permuted,
)  # fmt: skip
def zeros(*_: Any, out: TensorType) -> Value:
    return ir.full(out.shape, 0, out.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: Any, out: TensorType) -> Value:
    return ir.full(out.shape, 1, out.dtype)


@rule(aten.arange)
def arange(*bounds: Any, out: TensorType) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not out.dtype.is_float or not any(isinstance(number, (float, Value)) for number in (start, step)):
        exact = DType.I64
    else:
        exact = DType.F64
    steps = ir.iota(out.shape[0], exact) * ir.as_value(step, exact)
    return ir.convert(steps + ir.as_value(start, exact), out.dtype)


def evenly_spaced(start: Value, end: Value, count: Size) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    places = ir.iota(count, start.dtype)
    step = (end - start) / ir.smax(count - 1, 1)
    first_half = ir.iota(count) < ir.smax(count // 2, 1)
    return ir.select(first_half, start + step * places, end - step * ((count - 1) - places))


@rule(aten.linspace)
def linspace(start: Any, end: Any, count: Size, *, out: TensorType) -> Value:
    dtype = out.dtype.accumulator if out.dtype.is_float else DType.F64
    start, end = (ir.convert(ir.as_value(bound, out.dtype), dtype) for bound in (start, end))
    return ir.convert(evenly_spaced(start, end, count), out.dtype)


@rule(aten.logspace)
def logspace(start: Any, end: Any, count: Size, base: float, *, out: TensorType) -> Value:
    start, end = (ir.convert(ir.as_value(bound, out.dtype), DType.F64) for bound in (start, end))
    return ir.convert(ir.pow_(base, evenly_spaced(start, end, count)), out.dtype)


@rule(prims.iota)
def iota(length: Size, *, start: Size, step: Size, out: TensorType) -> Value:
    return ir.iota(length, out.dtype) * step + start
