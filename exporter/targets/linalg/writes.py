"""Linalg cannot write at a computed position, so each element of the result looks for its own updates.

Every step is parallel. A loop of `tensor.insert` would not be, and IREE copies the tensor at each turn.
"""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir
from exporter.ir import DType, TensorType, Value
from exporter.ir.sizes import bounds
from exporter.passes.broadcasts import distinct_rows, gather_rows
from exporter.passes.rewrite import Rewritten
from exporter.targets.mlir import NativeOp, widened

from . import sorting
from .scalars import COMBINERS

COLLECT = NativeOp("collect")

# Looking through all the updates beats sorting them up to this many in a row, or this many steps in all.
_FEW_UPDATES, _FEW_STEPS = 64, 2**24


def _is_cheap_to_search(shape: ir.Shape, count: ir.Size) -> bool:
    return bounds(count)[1] <= _FEW_UPDATES or bounds(ir.product(shape) * count)[1] <= _FEW_STEPS


def _last_at_or_below(keys: Value, shape: ir.Shape, axis: int) -> Value:
    """For each position along the axis, where the last of the sorted keys is that is no greater, or 0."""
    count = keys.shape[axis]

    def turn(reach: Value, low: Value, high: Value, keys: Value) -> list[Value]:
        middle = ir.shift_right(low + high + 1, 1)
        fits = ir.gather(keys, middle, axis) <= ir.positions(shape, axis, keys.dtype)
        return [reach * 2, ir.select(fits, middle, low), ir.select(fits, high, ir.maximum(middle - 1, low))]

    start = [ir.constant(1, DType.I64), ir.full(shape, 0, DType.I32), ir.full(shape, count - 1, DType.I32)]
    return ir.while_loop(lambda reach, *_: reach < count, turn, start, [keys])[1]


def _combine_equal_keys(
    keys: Value,
    updates: Value,
    along: int,
    axis: int,
    combine: Callable[..., Value],
    lay: Callable[..., Value],
) -> Value:
    """A scan that starts anew at each key, so that the last update of a key holds them all."""
    count = keys.shape[along]

    def turn(reach: Value, totals: Value, keys: Value) -> list[Value]:
        earlier = ir.iota(count) - reach
        place = ir.maximum(earlier, 0)
        same = ir.along(earlier >= 0, along, keys.rank) & ir.eq(ir.take(keys, place, along), keys)
        return [reach * 2, ir.select(lay(same), combine(ir.take(totals, place, axis), totals), totals)]

    return ir.while_loop(lambda reach, *_: reach < count, turn, [ir.constant(1, DType.I64), updates], [keys])[
        1
    ]


def write(node: ir.Node, x: Value, indices: Value, updates: Value, axis: int, combine: str) -> Rewritten:
    """`put` or `scatter`."""
    if 0 in updates.shape:
        return x
    if node.has(ir.Trait.FILLS_ROW):
        return None
    if x.dtype.is_half and combine in ("add", "mul"):
        return widened(node)
    slices = node.is_a("put")
    read, along = (ir.take, 0) if slices else (gather_rows, axis)
    targets = (x.shape[axis],) if slices else x.shape

    def lay(value: Value) -> Value:
        return ir.along(value, axis, x.rank) if slices else value

    if bounds(indices.shape[along])[0] == 0:  # The reads below need at least one element.
        indices, updates = ir.pad_axis(indices, along, 0, 1, -1), ir.pad_axis(updates, axis, 0, 1)
    count = indices.shape[along]
    merge = (lambda old, new: new) if combine == "set" else ir.OPS[COMBINERS[combine]]
    if combine != "set" and _is_cheap_to_search(x.shape, count):
        spread = ir.broadcast(lay(indices), updates.shape)
        return merge(x, COLLECT(spread, updates, axis=axis, how=combine, result=x.type))
    if combine == "set" and _is_cheap_to_search(targets, count):
        turns = ir.broadcast(ir.positions(indices.shape, along, DType.I32), indices.shape)
        last = COLLECT(indices, turns, axis=along, how="max", result=TensorType(targets, DType.I32))
        found, last = last >= 0, ir.maximum(last, 0)
    else:
        keys, order = sorting.sort(distinct_rows(indices, along), along, descending=False)
        targets = ir.replaced(keys.shape, along, x.shape[axis])
        updates = read(updates, order, axis)
        if combine != "set":
            updates = _combine_equal_keys(keys, updates, along, axis, merge, lay)
        last = _last_at_or_below(keys, targets, along)
        found = ir.eq(ir.gather(keys, last, along), ir.positions(targets, along, keys.dtype))
    return ir.select(lay(found), merge(x, read(updates, last, axis)), x)
