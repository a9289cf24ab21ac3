"""Operators whose result's size depends on data. The driver matches their sizes with PyTorch's symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, fallback_rule, rule
from exporter.frontend.lowering.validation import checked_counts, checked_from_end
from exporter.ir import DType, Size, TensorType, Value


@rule(aten._local_scalar_dense)
def item(x: Value, *, site: Site) -> None:
    value = ir.convert(ir.reshape(x, ()), DType.F64 if x.dtype.is_float else DType.I64)
    site.lowering.symbols.define_number(site.node.meta["val"], value)


def _coordinates(positions: Value, shape: Sequence[Size]) -> list[Value]:
    """Row-major positions as one index for each axis."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(ir.rem(positions, ir.smax(size, 1)))
        positions = positions / ir.smax(size, 1)
    return [positions, *reversed(indices)][: len(shape)]


def _as_rows(positions: Value, shape: Sequence[Size]) -> Value:
    return (
        ir.stack(_coordinates(positions, shape), 1) if shape else ir.full((*positions.shape, 0), 0, DType.I64)
    )


@rule(aten.nonzero.default)
def nonzero(x: Value) -> Value:
    return _as_rows(ir.nonzero(ir.convert(x, DType.BOOL)), x.shape)


@rule(aten.nonzero_static.default)
def nonzero_static(x: Value, *, size: Size, fill_value: int) -> Value:
    mask = ir.flatten(ir.convert(x, DType.BOOL))
    rows = _as_rows(ir.resize_axis(ir.packed_positions(mask), 0, size), x.shape)
    return ir.select(ir.iota(size)[:, None] < ir.reduce_sum(ir.convert(mask, DType.I64)), rows, fill_value)


@rule(aten.masked_select.default)
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = ir.broadcast_all(x, mask)
    return ir.take(ir.flatten(x), ir.nonzero(mask))


def _sorted_order(rows: Value) -> Value:
    """Lexicographic: a stable sort by each column, from the last to the first."""

    def by_column(done: Value, order: Value) -> Value:
        keys = ir.take(ir.take(rows, (rows.shape[1] - 1) - done, 1), order)
        return ir.take(order, ir.sort(keys, 0)[1])

    if rows.shape[1] == 1:
        return ir.sort(ir.flatten(rows), 0)[1]
    return ir.for_loop(rows.shape[1], by_column, [ir.iota(rows.shape[0])])[0]


def _unique(x: Value, dim: int | None, sort: bool, wanted: Sequence[bool]) -> list[Value]:
    """The distinct slices, the number of each original one, and their counts. NaN differs from itself."""
    source, axis = (ir.flatten(x), 0) if dim is None or not x.rank else (x, dim)
    rows = numeric(widen(ir.flatten(ir.move_axis(source, axis, 0), 1)))
    count = rows.shape[0]
    steps = ir.iota(count)
    order = _sorted_order(rows) if sort and count != 0 else steps
    previous = ir.take(order, ir.maximum(steps - 1, 0))
    first = ir.eq(steps, 0) | ir.reduce_any(ir.ne(ir.take(rows, order), ir.take(rows, previous)), 1)
    starts = steps if count == 0 else ir.nonzero(first)
    inverse = ir.put(steps, order, ir.cumsum(ir.convert(first, DType.I64), 0) - 1)
    ends = ir.take(ir.pad_axis(starts, 0, 0, 1, count), ir.iota(starts.shape[0]) + 1)
    extras = [ir.reshape(inverse, x.shape) if dim is None else inverse, ends - starts]
    nothing = ir.full([0], 0, DType.I64)
    values = ir.take(source, ir.take(order, starts), axis)
    return [
        values,
        *(
            extra if asked or dim is not None else nothing
            for extra, asked in zip(extras, wanted, strict=True)
        ),
    ]


rule(aten._unique2.default)(lambda x, _, *wanted: _unique(x, None, True, wanted))
rule(aten.unique_dim.default)(lambda x, dim, _, *wanted: _unique(x, dim, True, wanted))
rule(aten.unique_consecutive.default)(
    lambda x, inverse, counts, dim: _unique(x, dim, False, (inverse, counts))
)


@rule(aten.repeat_interleave.Tensor)
def repeated_indices(counts: Value, *, output_size: Size | None) -> Value:
    repeats = checked_counts(counts, "a count of repeat_interleave is negative")
    ends = ir.cumsum(repeats, 0)
    if (total := output_size) is None:
        total = ir.size_from(ir.reduce_sum(repeats))
    else:
        ir.require(ir.eq(ir.reduce_sum(repeats), total), "the counts do not add up to output_size")
    # An index goes up by one for each run that ends at or before its place.
    marks = ir.put(ir.full([total + 1], 0, DType.I64), ends, ir.constant(1, DType.I64), 0, "add")
    return ir.convert(ir.cumsum(ir.slice_axis(marks, 0, 0, total), 0), counts.dtype)


@rule(aten.bincount.default)
def bincount(x: Value, weights: Value | None, least: Size) -> Value:
    x = checked_counts(x, "bincount meets a negative number")
    size = ir.size_from(ir.reduce_max(ir.pad_axis(x + 1, 0, 0, 1, least)))
    dtype = DType.I64 if weights is None else DType.F32 if weights.dtype is DType.F32 else DType.F64
    return ir.put(
        ir.full([size], 0, dtype), x, ir.as_value(1 if weights is None else weights, dtype), 0, "add"
    )


def _from_start(index: Size | None, size: Size, default: Size = 0) -> Value:
    """Python's reading of a bound of a slice, where its sign is known only when the program runs."""
    place = ir.constant(default if index is None else index, DType.I64)
    return ir.clamp(ir.select(place < 0, place + size, place), 0, size)


def _span(size: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Value, Value]:
    first = _from_start(start, size)
    return first, (ir.maximum(_from_start(stop, size, size) - first, 0) + (step - 1)) / step


@fallback_rule(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_by_data(x: Value, dim: int, start: Size | None, stop: Size | None, step: int) -> Value:
    first, count = _span(x.shape[dim], start, stop, step)
    return ir.take(x, ir.iota(ir.size_from(count, ir.ceildiv(x.shape[dim], step))) * step + first, dim)


@fallback_rule(aten.slice_scatter.default)
def slice_scatter_by_data(x: Value, source: Value, dim: int, start: Size | None, _: Any, step: int) -> Value:
    places = ir.iota(source.shape[dim]) * step + _from_start(start, x.shape[dim])
    return ir.put(x, places, ir.convert(source, x.dtype), dim)


def _place(site: Site, position: int, size: Size) -> Value:
    """The index in that argument, counted from the start."""
    index = ir.as_value(site.lowering.symbols.scalar(site.node.args[position]), DType.I64)
    return checked_from_end(index, size)


@fallback_rule(aten.select.int, aten.select_copy.int)
def select_by_data(x: Value, dim: int, _: Size, *, site: Site) -> Value:
    return ir.take(x, _place(site, 2, x.shape[dim]), dim)


@fallback_rule(aten.select_scatter.default)
def select_scatter_by_data(x: Value, source: Value, dim: int, _: Size, *, site: Site) -> Value:
    return ir.put(x, _place(site, 3, x.shape[dim]), ir.convert(source, x.dtype), dim)


@fallback_rule(aten.select_backward.default)
def select_backward_by_data(
    grad: Value, shape: Sequence[Size], dim: int, index: Size, *, site: Site
) -> Value:
    return select_scatter_by_data(ir.full(shape, 0, grad.dtype), grad, dim, index, site=site)


@fallback_rule(aten.slice_backward.default)
def slice_backward_by_data(grad: Value, shape: Sequence[Size], *place: Any) -> Value:
    return slice_scatter_by_data(ir.full(shape, 0, grad.dtype), grad, *place)


@rule(aten.squeeze, aten.squeeze_copy)
def squeeze(x: Value, dims: Any = None, *, out: TensorType) -> Value:
    """The trace keeps an axis whose size depends on data, while eager drops it when the size is 1."""
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in [x.shape[axis] for axis in named] if out.rank else ():
        if ir.sizes.example(size) is None and size in out.shape:
            ir.sizes.assume("ne", size, 1)
    return ir.reshape(x, out.shape)
