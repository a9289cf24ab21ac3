"""Writing at computed positions by reading only, so that repeated indices need nothing of the target."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from exporter import ir
from exporter.ir import DType, Value

from ..folding import constant_of, known_value
from ..rewrite import Rewritten
from .ordering import LARGEST_TABLE

_COMBINE = {"add": ir.add, "mul": ir.mul, "max": ir.maximum, "min": ir.minimum, "set": lambda _, new: new}
_REDUCE = {"add": ir.reduce_sum, "mul": ir.reduce_prod, "max": ir.reduce_max, "min": ir.reduce_min}


def write(x: Value, indices: Value, updates: Value, axis: int, combine: str) -> Value | None:
    """`scatter`, or `put` if the indices are a vector."""
    if not (x.type.is_static and updates.type.is_static):
        return None
    if x.dtype.is_half and combine != "set":
        wide = write(ir.convert(x, DType.F32), indices, ir.convert(updates, DType.F32), axis, combine)
        return None if wide is None else ir.convert(wide, x.dtype)
    size, count = int(x.shape[axis]), int(updates.shape[axis])
    known = constant_of(indices) if indices.rank == 1 else None
    if known is not None and 0 <= known[0] <= size - count and (np.diff(known) == 1).all():
        return _write_range(x, int(known[0]), updates, axis, combine)
    indices, shared = ir.convert(indices, DType.I64), indices.rank < x.rank

    def read(table: Value, places: Value) -> Value:
        return ir.take(table, places, axis) if shared else ir.gather(table, places, axis)

    def spread(values: Value) -> Value:
        return ir.along(values, axis, x.rank) if shared else values

    line = 0 if shared else axis
    if combine != "set" and x.numel * count <= LARGEST_TABLE:
        hits = ir.eq(ir.unsqueeze(spread(indices), axis), ir.unsqueeze(ir.positions(x.shape, axis), axis + 1))
        chosen = ir.select(hits, ir.unsqueeze(updates, axis), x.dtype.identity(combine))
        return _COMBINE[combine](x, _REDUCE[combine](chosen, axis + 1))
    wanted = ir.broadcast(ir.along(ir.iota(size), line, indices.rank), ir.replaced(indices.shape, line, size))
    if combine == "set" and indices.numel * size <= LARGEST_TABLE:
        rows = ir.unsqueeze(indices, line)
        hits = ir.eq(rows, ir.unsqueeze(wanted, line + 1))
        last = ir.reduce_max(ir.select(hits, ir.positions(rows.shape, line + 1), -1), line + 1)
        return ir.select(spread(last >= 0), read(updates, ir.maximum(last, 0)), x)
    known = known_value(indices)
    runs = _runs(indices, wanted, line) if known is None else _known_runs(known.clip(0, size - 1), size, line)
    totals = read(updates, runs.order)
    # Equal indices are now neighbours. The last of each run gathers the others, from ever further back.
    for shift in (1 << bit for bit in range((runs.longest - 1).bit_length()) if combine != "set"):
        same = ir.eq(runs.indices, ir.pad_axis(runs.indices, line, shift, -shift, -1))
        totals = ir.select(
            spread(same), _COMBINE[combine](ir.pad_axis(totals, axis, shift, -shift), totals), totals
        )
    return ir.select(spread(runs.found), _COMBINE[combine](x, read(totals, runs.last)), x)


class _Runs(NamedTuple):
    """The indices in ascending order, which makes runs of equal ones."""

    indices: Value
    order: Value
    longest: int
    # For each position that can be written: whether it has a run, and where that run ends.
    found: Value
    last: Value


def _runs(indices: Value, wanted: Value, axis: int) -> _Runs:
    indices, order = ir.sort(indices, axis)
    last = _last_at_most(indices, wanted, axis)
    return _Runs(
        indices, order, int(indices.shape[axis]), ir.eq(ir.gather(indices, last, axis), wanted), last
    )


def _known_runs(indices: np.ndarray, size: int, axis: int) -> _Runs:
    """Sorting at export time saves a sorting network, and the folding of each of its stages."""
    order = np.argsort(indices, axis, stable=True)
    ascending = np.take_along_axis(indices, order, axis)
    shape = (*indices.shape[:axis], size, *indices.shape[axis + 1 :])
    key: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    key[axis] = ascending
    counts = np.zeros(shape, np.int64)
    np.add.at(counts, tuple(key), 1)
    last = np.maximum(counts.cumsum(axis) - 1, 0)
    return _Runs(
        ir.constant(ascending),
        ir.constant(order),
        int(counts.max()),
        ir.constant(counts > 0),
        ir.constant(last),
    )


def _write_range(x: Value, start: int, updates: Value, axis: int, combine: str) -> Value:
    end, size = start + updates.shape[axis], x.shape[axis]
    written = _COMBINE[combine](ir.slice_axis(x, axis, start, end), updates)
    before = [ir.slice_axis(x, axis, 0, start)] if start else []
    return ir.concat([*before, written, *([ir.slice_axis(x, axis, end, size)] if end < size else [])], axis)


def _last_at_most(ascending: Value, wanted: Value, axis: int) -> Value:
    """A binary search. Where nothing is at most what is wanted, it gives 0."""
    count = int(ascending.shape[axis])
    place = ir.full_like(wanted, 0)
    for bit in reversed(range((count - 1).bit_length())):
        probe = ir.minimum(place + (1 << bit), count - 1)
        place = ir.select(ir.gather(ascending, probe, axis) <= wanted, probe, place)
    return place


STAND_INS: dict[str, tuple[Callable[..., Rewritten], ...]] = {"scatter": (write,), "put": (write,)}
