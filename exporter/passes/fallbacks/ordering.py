"""Stand-ins for sorting, and for moving or reducing along an axis. They need static sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from exporter import ir
from exporter.ir import DType, Value

from ..rewrite import Rewritten
from .positions import positions

# An all-pairs comparison takes few operations, and is used while its table has at most this many elements.
LARGEST_TABLE = 1 << 20


def goes_first(
    keys: Value, order: Value, other_keys: Value, other_order: Value, descending: bool = False
) -> Value:
    """Whether an element sorts before another one. NaN is the greatest, and ties keep their order."""

    def below(low: Value, high: Value) -> Value:
        return (low < high) | (ir.is_nan(high) & ~ir.is_nan(low)) if keys.dtype.is_float else low < high

    ours, theirs = (other_keys, keys) if descending else (keys, other_keys)
    return below(ours, theirs) | (~below(theirs, ours) & (order < other_order))


def _order_by_counting(x: Value, axis: int, descending: bool) -> Value:
    """An element's place in the result is the number of those that go before it."""
    rows, columns = ir.unsqueeze(x, axis + 1), ir.unsqueeze(x, axis)
    row, column = ir.positions(rows.shape, axis), ir.positions(columns.shape, axis + 1)
    earlier = ir.convert(goes_first(rows, row, columns, column, descending), DType.I64)
    place = ir.reduce_sum(earlier, axis, keepdims=True)
    return ir.reduce_max(ir.select(ir.eq(place, row), column, 0), axis + 1)


def _order_by_network(x: Value, axis: int, descending: bool) -> Value:
    """A bitonic network in which every comparison puts the lesser first, so that it needs no padding."""
    length = int(x.shape[axis])
    place, order = ir.iota(length), ir.broadcast(ir.positions(x.shape, axis), x.shape)

    @functools.cache
    def pairing(flipped: int) -> tuple[Value, Value]:
        """Each element's partner, and whether the element is the earlier of the two."""
        wanted = positions(length, flipped=flipped)
        partner = ir.select(wanted < length, wanted, place)
        return partner, ir.along(place < partner, axis, x.rank)

    for level in range((length - 1).bit_length()):
        for flipped in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level)))):
            partner, is_earlier = pairing(flipped)
            other, other_order = ir.take(x, partner, axis), ir.take(order, partner, axis)
            other_first = goes_first(other, other_order, x, order, descending)
            swap = ir.eq(other_first, is_earlier)
            x, order = ir.select(swap, other, x), ir.select(swap, other_order, order)
    return order


def _sort(x: Value, axis: int, descending: bool) -> tuple[Value, Value] | None:
    if not x.type.is_static:
        return None
    small = x.numel * x.shape[axis] <= LARGEST_TABLE
    order = (_order_by_counting if small else _order_by_network)(x, axis, descending)
    return ir.gather(x, order, axis), order


def _by_halves(combine: Callable[[Value, Value], Value]) -> Callable[..., Value | None]:
    def reduce(x: Value, axes: tuple[int, ...]) -> Value | None:
        if not x.type.is_static or 0 in x.shape:
            return None
        for axis in reversed(axes):
            while (length := int(x.shape[axis])) > 1:
                half = length // 2
                pairs = combine(ir.slice_axis(x, axis, 0, half), ir.slice_axis(x, axis, half, 2 * half))
                x = (
                    ir.concat([pairs, ir.slice_axis(x, axis, 2 * half, length)], axis)
                    if length % 2
                    else pairs
                )
            x = ir.squeeze(x, axis)
        return x

    return reduce


def _unstrided(x: Value, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]) -> Value | None:
    """A step is the first column of a table whose rows are that long."""
    if set(steps) == {1}:
        return None
    x = ir.slice_(x, starts, limits)
    for axis, step in enumerate(steps):
        if step > 1:
            count = ir.ceildiv(x.shape[axis], step)
            if count == 1:
                x = ir.slice_axis(x, axis, 0, 1)
                continue
            rows = ir.pad_axis(x, axis, 0, count * step - x.shape[axis])
            rows = ir.reshape(rows, ir.replaced(x.shape, axis, count, step))
            x = ir.squeeze(ir.slice_axis(rows, axis + 1, 0, 1), axis + 1)
    return x


def _reverse(x: Value, axes: tuple[int, ...]) -> Value:
    for axis in axes:
        x = ir.take(x, (x.shape[axis] - 1) - ir.iota(x.shape[axis]), axis)
    return x


def _pad(x: Value, fill: Value, low: ir.Shape, high: ir.Shape, interior: tuple[int, ...]) -> Value | None:
    if any(interior):
        return None
    for axis, ends in enumerate(zip(low, high, strict=True)):
        shapes = [ir.replaced(x.shape, axis, end) for end in ends]
        before, after = ([ir.broadcast(fill, shape)] if shape[axis] != 0 else [] for shape in shapes)
        x = ir.concat([*before, x, *after], axis)
    return x


def _gather(x: Value, indices: Value, axis: int) -> Value:
    places = ir.convert(indices, DType.I64) * ir.product(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis and x.shape[other] != 1:
            places = places + ir.positions(x.shape, other) * ir.product(x.shape[other + 1 :])
    return ir.take(ir.flatten(x), places)


STAND_INS: dict[str, tuple[Callable[..., Rewritten], ...]] = {
    "sort": (_sort,),
    "reduce_sum": (_by_halves(ir.add),),
    "reduce_prod": (_by_halves(ir.mul),),
    "reduce_max": (_by_halves(ir.maximum),),
    "reduce_min": (_by_halves(ir.minimum),),
    "slice": (_unstrided,),
    "reverse": (_reverse,),
    "pad": (_pad,),
    "gather": (_gather,),
}
