"""Reductions over runs of rows: embedding bags and segments, with their gradients."""

from __future__ import annotations

import math
from typing import Any

from exporter import ir
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.registry import aten, widened
from exporter.frontend.lowering.validation import checked_counts, checked_indices
from exporter.ir import DType, Size, TensorType, Value

from .indexing import embedding_backward
from .scattering import identity_of
from .sorting import bisect

_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """Which bag each index is in. Padding, and what lies past the last bag, goes to a spare one."""

    def __init__(self, indices: Value, offsets: Value, count: Size, padding_row: int) -> None:
        self.count = count
        self.owners = bisect(ir.convert(offsets, DType.I64), ir.iota(indices.shape[0]), right=True) - 1
        self._places = ir.select(ir.eq(indices, padding_row), count, self.owners)
        self.sizes = self.combine(ir.full(indices.shape, 1, DType.I64), "add")

    def combine(self, rows: Value, how: str) -> Value:
        start = ir.full((self.count + 1, *rows.shape[1:]), identity_of(how, rows.dtype), rows.dtype)
        return ir.put(start, self._places, rows, 0, how)[:-1]

    def spread(self, bags: Value) -> Value:
        return ir.take(ir.pad_axis(bags, 0, 0, 1), self._places)

    def averaged(self, bags: Value) -> Value:
        return bags / ir.convert(ir.maximum(self.sizes, 1), bags.dtype)[:, None]


def _check_offsets(offsets: Value, length: Size, is_ordered: bool) -> None:
    problem = "the offsets of embedding_bag must rise from 0 to at most the number of indices"
    ir.in_range(offsets[:1], 0, 0, problem)
    ir.in_range(offsets, 0, length, problem)
    if not is_ordered:
        ir.require(offsets[:-1] <= offsets[1:], problem)


@widened(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    _: bool,
    mode: int,
    *rest: Any,
    out: list[TensorType],
    site: Site,
) -> Any:
    _, weights, has_last_offset, padding_row = rest
    # For a matrix of indices PyTorch makes the offsets with `arange`, and those are in order.
    _check_offsets(offsets, indices.shape[0], site.node.args[2].target == aten.arange.start_step)
    bags = _Bags(indices, offsets, out[0].shape[0], padding_row)
    used = ir.select(bags.owners < bags.count, indices, 0) if has_last_offset else indices
    indices = checked_indices(used, table.shape[0])
    rows, winners = ir.take(table, indices), None
    if mode == _MAX:
        # A later row wins only if it is greater, so NaN counts just in a bag's first row.
        order, length = ir.broadcast(ir.positions(rows.shape, 0), rows.shape), indices.shape[0]
        leads = ir.eq(order, bags.spread(bags.combine(order, "min")))
        ranked = ir.select(ir.is_nan(rows), ir.select(leads, ir.full_like(rows, math.inf), -math.inf), rows)
        wins = ir.eq(ranked, bags.spread(bags.combine(ranked, "max")))
        first = ir.minimum(bags.combine(ir.select(wins, order, length), "min"), length)
        result = ir.gather(ir.pad_axis(rows, 0, 0, 1), first, 0)
        winners = ir.take(ir.pad_axis(indices, 0, 0, 1), first)
    else:
        result = bags.combine(rows if weights is None else rows * weights[:, None], "add")
        result = bags.averaged(result) if mode == _MEAN else result
    # PyTorch fills in the results for its gradient only where it has a use for them.
    extras = zip((bags.owners, bags.sizes, winners), out[1:], strict=True)
    return result, *(
        ir.full(extra.shape, 0, extra.dtype) if known is None or known.shape != extra.shape else known
        for known, extra in extras
    )


@widened(aten._embedding_bag_backward.default)
def embedding_bag_backward(grad: Value, indices: Value, offsets: Value, *rest: Any, out: TensorType) -> Value:
    _, _, winners, rows, by_frequency, mode, _, weights, padding_row = rest
    bags = _Bags(indices, offsets, grad.shape[0], padding_row)
    if by_frequency:
        raise ir.Inexpressible(
            "PyTorch's scale_grad_by_freq for embedding_bag differs from its documentation"
        )
    if mode == _MAX:
        shares = ir.select((bags.sizes > 0)[:, None], grad, 0)
        return ir.scatter(ir.full(out.shape, 0, grad.dtype), winners, shares, 0, "add")
    shares = bags.spread(bags.averaged(grad) if mode == _MEAN else grad)
    return embedding_backward(
        shares if weights is None else shares * weights[:, None], indices, rows, -1, False
    )


@widened(aten._embedding_bag_per_sample_weights_backward.default)
def bag_weights_backward(grad: Value, table: Value, indices: Value, offsets: Value, *rest: Any) -> Value:
    bags = _Bags(indices, offsets, grad.shape[0], rest[-1])
    return ir.reduce_sum(bags.spread(grad) * ir.take(table, indices), 1)


class _Segments:
    """Which segment each element is in. Those outside all segments go to a spare one at either end."""

    def __init__(self, data: Value, lengths: Value | None, offsets: Any) -> None:
        if lengths is not None:
            offsets = ir.pad_axis(ir.cumsum(lengths, -1), -1, 1, 0)
        offsets, self.axis = ir.convert(offsets, DType.I64), offsets.rank - 1
        inner = (..., *[None] * (data.rank - offsets.rank))
        order = ir.broadcast(ir.iota(data.shape[self.axis]), data.shape[: offsets.rank])
        self._places = ir.broadcast(bisect(offsets, order, right=True)[inner], data.shape)
        self.lengths = ir.convert(offsets[..., 1:] - offsets[..., :-1], data.dtype)[inner]

    def combine(self, data: Value, how: str, initial: Any = None) -> Value:
        count = self.lengths.shape[self.axis]
        initial = identity_of(how, data.dtype) if initial is None else initial
        start = ir.full(ir.replaced(data.shape, self.axis, count + 2), initial, data.dtype)
        return ir.slice_axis(ir.scatter(start, self._places, data, self.axis, how), self.axis, 1, count + 1)

    def spread(self, segments: Value) -> Value:
        return ir.gather(ir.pad_axis(segments, self.axis, 1, 1), self._places, self.axis)


_COMBINE = {
    "sum": "add",
    "mean": "add",
    "prod": "mul",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}


@widened(aten.segment_reduce.default)
def segment_reduce(
    data: Value, reduce: str, *, lengths: Any, offsets: Any, initial: Any, unsafe: bool, **_: Any
) -> Value:
    if lengths is not None and not unsafe:
        totals = ir.reduce_sum(checked_counts(lengths, "a length of segment_reduce is negative"), -1)
        ir.require(
            ir.eq(totals, data.shape[lengths.rank - 1]), "the segments' lengths do not add up to the data's"
        )
    segments = _Segments(data, lengths, offsets)
    result = segments.combine(data, _COMBINE[reduce], initial)
    if reduce != "mean":
        return result
    return result / (segments.lengths if initial is None else ir.maximum(segments.lengths, 1))


@widened(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    grad: Value,
    result: Value,
    data: Value,
    reduce: str,
    *,
    lengths: Any,
    offsets: Any,
    initial: Any,
    axis: int,
) -> Value:
    segments = _Segments(data, lengths, offsets)
    if _COMBINE[reduce] == "add":
        return segments.spread(grad / segments.lengths if reduce == "mean" else grad)
    if reduce != "prod":
        wins = ir.eq(data, segments.spread(result)) | ir.is_nan(data)
        ties = segments.combine(ir.convert(wins, data.dtype), "add")
        return ir.select(wins, segments.spread(ir.select(grad > 0, grad / ties, grad)), 0)  # As PyTorch does.
    odd = ir.eq(data, 0) | ir.is_nan(data)
    rest = segments.spread(grad * segments.combine(ir.select(odd, 1, data), "mul", initial))
    for kind, factor in ((ir.eq(data, 0), 0), (ir.is_nan(data), math.nan)):
        flags = ir.convert(kind, DType.I32)
        rest = ir.select(segments.spread(segments.combine(flags, "add")) > flags, rest * factor, rest)
    return ir.select(odd, rest, segments.spread(grad * result) / data)
