"""Sorting, order statistics and searching. Ties keep their order, which PyTorch mostly leaves open."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, promote, widen
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.frontend.lowering.validation import checked_indices, with_elements
from exporter.ir import DType, Size, TensorType, Value


def _sortable(x: Value) -> Value:
    return numeric(x if x.rank else x[None])


def _shaped(results: Any, out: list[TensorType]) -> list[Value]:
    return [ir.reshape(result, wanted.shape) for result, wanted in zip(results, out, strict=True)]


@widened(aten.sort.default, aten.sort.stable)
def sort(x: Value, dim: int, descending: bool, *, stable: Any = None, out: Any) -> Any:
    return _shaped(ir.sort(_sortable(x), dim, descending), out)


@widened(aten.topk.default)
def topk(x: Value, k: Size, dim: int, largest: bool, _: bool, *, out: Any) -> Any:
    return _shaped(ir.top_k(with_elements(_sortable(x), dim, k), dim, k, largest), out)


@widened(aten.kthvalue.default)
def kthvalue(x: Value, k: Size, dim: int, _: bool, *, out: Any) -> Any:
    ordered = ir.sort(with_elements(_sortable(x), dim, k), dim)
    return _shaped([ir.slice_axis(part, dim, k - 1, k) for part in ordered], out)


def _median(skip_nan: bool) -> Callable[..., Any]:
    def lower(x: Value, dim: int | None = None, _: bool = False, *, out: Any) -> Any:
        if dim is None and 0 in x.shape:
            return ir.constant(math.nan if x.dtype.is_float else 0, x.dtype)
        x, axis = (ir.flatten(x), 0) if dim is None else (with_elements(_sortable(x), dim), dim)
        if ir.sizes.example(x.shape[axis]) is None and dim is None:  # The median of nothing is NaN.
            x = ir.resize_axis(x, 0, ir.smax(x.shape[0], 1), math.nan if x.dtype.is_float else 0)
        ordered = ir.sort(x, axis)
        numbers = ir.reduce_sum(ir.convert(~ir.is_nan(x), DType.I64), axis, keepdims=True)
        place = ir.maximum(numbers - 1, 0) / 2
        if not skip_nan:  # The first NaN comes right after the numbers.
            place = ir.select(numbers < x.shape[axis], numbers, place)
        results = [ir.gather(part, place, axis) for part in ordered]
        return ir.reshape(results[0], ()) if dim is None else _shaped(results, out)

    return lower


widened(aten.median.default, aten.median.dim)(_median(skip_nan=False))
widened(aten.nanmedian.default, aten.nanmedian.dim)(_median(skip_nan=True))


@widened(aten.mode.default)
def mode(x: Value, dim: int, _: bool, *, out: Any) -> Any:
    """The smallest of the most frequent values, at its last place."""
    if x.dtype.is_float:
        ir.require(~ir.is_nan(x), "mode got a NaN, for which PyTorch's result depends on how it sorts")
    values, order = ir.sort(with_elements(_sortable(x), dim), dim)
    places = ir.broadcast(ir.positions(values.shape, dim), values.shape)
    starts = ir.select(ir.ne(values, ir.pad_axis(values, dim, 1, -1)), places, 0)
    (starts,) = ir.prefix_scan(lambda a, b: [ir.maximum(a, b)], [starts], [0], dim)
    longest = ir.unsqueeze(ir.argmax(places - starts, dim), dim)
    return _shaped([ir.gather(part, longest, dim) for part in (values, order)], out)


def bisect(boundaries: Value, x: Value, right: bool) -> Value:
    """Binary search on the last axis. The probes are PyTorch's, so NaN and unsorted rows agree too."""
    length = boundaries.shape[-1]
    low, high = ir.full(x.shape, 0, DType.I64), ir.full(x.shape, length, DType.I64)
    for _ in range(int(min(ir.sizes.bounds(length)[1], 2**31)).bit_length()):
        middle = (low + high) / 2
        place = ir.minimum(middle, length - 1)
        probe = ir.take(boundaries, place) if boundaries.rank == 1 else ir.gather(boundaries, place, -1)
        stays = (probe > x if right else probe >= x) | (low >= high)
        low, high = ir.select(stays, low, middle + 1), ir.select(stays, middle, high)
    return low


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    boundaries: Value, x: Any, *, out_int32: bool, right: bool, side: Any = None, sorter: Any = None
) -> Value:
    boundaries, x = (numeric(widen(operand)) for operand in promote(boundaries, x))
    if sorter is not None:
        boundaries = ir.gather(boundaries, checked_indices(sorter, boundaries.shape[-1]), -1)
    return ir.convert(bisect(boundaries, x, right or side == "right"), DType.I32 if out_int32 else DType.I64)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
