"""Finds the checks that a caller can make on the entry function's arguments, so that the module need not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from exporter import ir
from exporter.ir import Size, Trait, Value
from exporter.ir.sizes import at_most, bounds, example

from ..folding import splat_of
from ..ranges import Ranges

# The start, the stop and the step on each axis.
Part: TypeAlias = tuple[tuple[Size, Size, int], ...]


@dataclass(frozen=True)
class Demand:
    """The elements of `value` must be from `low` to `high`, or among `also`."""

    value: Value
    low: Size
    high: Size
    also: tuple[int, ...] = ()
    # None stands for every element.
    part: Part | None = None
    # False if the demand covers more elements than the check reads.
    is_exact: bool = True

    def admits(self, array: np.ndarray) -> bool:
        return bool((((array >= self.low) & (array <= self.high)) | np.isin(array, self.also)).all())


def argument_checks(
    graph: ir.Graph, inputs: Collection[str], weights: Mapping[str, np.ndarray | None]
) -> dict[ir.Node, list[Demand]]:
    """For each check that depends only on which values the arguments hold: its demands on them.

    `inputs` are checked in each call. `weights`, which no call updates, are checked whole when they are
    loaded or set. A weight's value is None if it is not known yet.
    """
    ranges, found = Ranges(), {}

    def settled(demand: Demand) -> Demand | None:
        name = demand.value.name
        ends = (demand.low, demand.high, *(end for axis in demand.part or () for end in axis))
        if name in inputs and demand.is_exact and all(example(end) is not None for end in ends):
            return demand
        if name not in weights:
            return None
        low, high = bounds(demand.low)[1], bounds(demand.high)[0]
        if not (np.isfinite(float(low)) and np.isfinite(float(high))):
            return None
        whole = Demand(demand.value, int(low), int(high), demand.also)
        return (
            whole if (whole == demand if (array := weights[name]) is None else whole.admits(array)) else None
        )

    for node in graph.nodes:
        if node.is_a("in_range"):
            sources = _at_arguments(Demand(node.inputs[0], node.attrs["low"], node.attrs["high"]), ranges)
            demands = [demand for source in sources or () if (demand := settled(source))]
            if sources is not None and len(demands) == len(sources):
                found[node] = demands
    return found


def _at_arguments(demand: Demand, ranges: Ranges) -> list[Demand] | None:
    """The same demand in terms of the graph's arguments, or None if the value is computed from them."""
    pending, found, seen = [demand], [], set()
    while pending:
        if (demand := pending.pop()) in seen:
            continue
        seen.add(demand)
        x = demand.value
        if ranges[x].within(demand.low, demand.high) or splat_of(x) in demand.also:
            continue
        if demand.part and any(at_most(stop, start) for start, stop, _ in demand.part):
            continue
        if demand.part == _whole(x):
            demand = replace(demand, part=None)
        if x.node is None:
            found.append(demand)
        elif (earlier := _before(x.node, demand)) is None:
            return None
        else:
            pending += earlier
    return found


def _whole(x: Value) -> Part:
    return tuple((0, size, 1) for size in x.shape)


def _before(node: ir.Node, demand: Demand) -> list[Demand] | None:
    if (rule := _RULES.get(node.op.name)) and (found := rule(demand, *node.inputs, **node.attrs)) is not None:
        return found
    if node.has(Trait.MOVES_DATA):
        sources = node.inputs[:1] if node.has(Trait.INDEXED) else node.inputs
        return [replace(demand, value=x, part=None, is_exact=False) for x in sources]
    return None


_RULES = ir.OpTable[Callable[..., list[Demand] | None]]()


@_RULES("convert")
def _convert(demand: Demand, x: Value, dtype: ir.DType) -> list[Demand] | None:
    return [replace(demand, value=x)] if x.dtype.is_integer and x.dtype.bits < dtype.bits else None


@_RULES("reshape")
def _reshape(demand: Demand, x: Value, shape: ir.Shape) -> list[Demand] | None:
    if demand.part is None:
        return [replace(demand, value=x)]
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        return None
    if any(axis[:2] != (0, 1) for axis, size in zip(demand.part, shape, strict=True) if size == 1):
        return None
    long_axes = (axis for axis, size in zip(demand.part, shape, strict=True) if size != 1)
    return [replace(demand, value=x, part=tuple((0, 1, 1) if n == 1 else next(long_axes) for n in x.shape))]


@_RULES("broadcast", "reverse")
def _same_elements(demand: Demand, x: Value, **_: ir.Attribute) -> list[Demand] | None:
    reads_all = demand.part is None and (demand.value.numel == x.numel or at_most(1, demand.value.numel))
    return [replace(demand, value=x)] if reads_all else None


@_RULES("transpose")
def _transpose(demand: Demand, x: Value, permutation: tuple[int, ...]) -> list[Demand]:
    part = demand.part and tuple(demand.part[permutation.index(axis)] for axis in range(x.rank))
    return [replace(demand, value=x, part=part)]


@_RULES("slice")
def _slice(
    demand: Demand, x: Value, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]
) -> list[Demand]:
    axes = zip(demand.part or _whole(demand.value), starts, limits, steps, strict=True)
    part = tuple(
        (first + start * gap, ir.smin(first + stop * gap, limit), step * gap)
        for (start, stop, step), first, limit, gap in axes
    )
    return [replace(demand, value=x, part=part)]


def _placed(demand: Demand, x: Value, offsets: ir.Shape) -> Demand:
    """The demand on a tensor that lies at these offsets in the demand's own."""
    if demand.part is None:
        return replace(demand, value=x)
    part = tuple(
        (ir.smax(start - offset, (start - offset) % step), ir.smax(ir.smin(stop - offset, size), 0), step)
        for (start, stop, step), offset, size in zip(demand.part, offsets, x.shape, strict=True)
    )
    return replace(demand, value=x, part=part)


@_RULES("pad")
def _pad(
    demand: Demand, x: Value, fill: Value, low: ir.Shape, high: ir.Shape, interior: tuple[int, ...]
) -> list[Demand] | None:
    padding = replace(demand, value=fill, part=None, is_exact=False)
    return None if any(interior) else [_placed(demand, x, low), padding]


@_RULES("concat")
def _concat(demand: Demand, *parts: Value, axis: int) -> list[Demand]:
    found, offset = [], ir.product([0])
    for x in parts:
        found.append(_placed(demand, x, ir.replaced((0,) * x.rank, axis, offset)))
        offset += x.shape[axis]
    return found


@_RULES("select")
def _select(demand: Demand, condition: Value, chosen: Value, otherwise: Value) -> list[Demand] | None:
    """A label that equals `ignore_index` is replaced by a valid one before it is used."""
    test = condition.node
    if test is None or not test.is_a("eq", "ne") or (ignored := splat_of(test.inputs[1])) is None:
        return None
    kept, stand_in = (chosen, otherwise) if test.is_a("ne") else (otherwise, chosen)
    if test.inputs[0] is not kept:
        return None
    return [
        replace(demand, value=kept, also=tuple(sorted({*demand.also, int(ignored)}))),
        replace(demand, value=stand_in, is_exact=False),
    ]
