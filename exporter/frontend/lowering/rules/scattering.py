"""Writes that combine with what is there, or that follow a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.frontend.lowering.validation import checked_fill, checked_from_end, checked_indices
from exporter.ir import DType, TensorType, Value

from .arithmetic import scaled
from .indexing import as_vector, scatter_into

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def identity_of(combine: str, dtype: DType) -> Any:
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combine]


def identity_among(combine: str, values: Value) -> Any:
    """Enough of an identity for these values. The ends of int64 would not fit a target that narrows it."""
    if values.dtype is DType.I64 and combine in ("max", "min"):
        return (ir.reduce_min if combine == "max" else ir.reduce_max)(values)
    return identity_of(combine, values.dtype)


def _put_slices(x: Value, dim: int, indices: Value, source: Any, combine: str) -> Value:
    updates = ir.as_value(source, x.dtype)
    indices = checked_indices(as_vector(indices), as_vector(x).shape[dim])
    return ir.reshape(ir.put(as_vector(x), indices, updates, dim, combine), x.shape)


def _reducing(write: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool) -> Value:
        x, source, combine = numeric(x), numeric(source), _COMBINE[reduce]
        if not include_self:
            x = write(x, dim, indices, identity_among(combine, source), "set")
        result = write(x, dim, indices, source, combine)
        if reduce != "mean":
            return result
        counts = write(ir.full(x.shape, int(include_self), DType.I32), dim, indices, 1, "add")
        counts = ir.maximum(counts, 1)
        if x.dtype.is_float:
            return result / ir.convert(counts, x.dtype)
        return ir.floor_divide(ir.convert(result, DType.I64), ir.convert(counts, DType.I64))

    return lower


widened(aten.scatter_reduce.two)(_reducing(scatter_into))
widened(aten.index_reduce.default)(_reducing(_put_slices))


@widened(aten.index_add.default)
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Any) -> Value:
    return _put_slices(numeric(x), dim, indices, scaled(numeric(source), alpha), "add")


@rule(aten.index_copy.default)
def index_copy(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _put_slices(x, dim, indices, source, "set")


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, indices: Value, fill: Any) -> Value:
    return _put_slices(
        x, dim, checked_from_end(indices, as_vector(x).shape[dim]), checked_fill(fill, x.dtype), "set"
    )


@rule(aten.take.default)
def take(x: Value, indices: Value) -> Value:
    return ir.take(ir.flatten(x), checked_from_end(indices, x.numel))


@rule(aten.put.default)
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = ir.flatten(numeric(widen(x)) if accumulate else x)
    places = checked_from_end(ir.flatten(indices), x.numel)
    written = _put_slices(flat, 0, places, ir.flatten(source), "add" if accumulate else "set")
    return ir.reshape(ir.convert(written, x.dtype), x.shape)


def _ranks(mask: Value, shape: ir.Shape) -> Value:
    """Counts the true elements from 1, in order. The false ones get 0."""
    flags = ir.convert(ir.flatten(ir.broadcast(mask, shape)), DType.I64)
    return ir.cumsum(flags, 0) * flags


@rule(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value, *, out: TensorType) -> Value:
    problem = "the source of masked_scatter has fewer elements than the mask selects"
    ranks = ir.in_range(_ranks(mask, out.shape), 0, source.numel, problem)
    picked = ir.take(ir.pad_axis(ir.flatten(source), 0, 1, 0), ranks)
    return ir.select(mask, ir.reshape(picked, out.shape), x)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Value, mask: Value, _: Any, *, out: TensorType) -> Value:
    shape = ir.broadcast_shapes(grad.shape, mask.shape)
    zeros = ir.full([out.numel + 1], 0, grad.dtype)
    written = ir.put(zeros, _ranks(mask, shape), ir.flatten(ir.broadcast(grad, shape)))
    return ir.reshape(written[1:], out.shape)
