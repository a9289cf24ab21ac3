"""Finds the chains of elementwise nodes and broadcasts that can run as one loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter import ir


class Read(NamedTuple):
    """A tensor, and for each of its axes the loop's axis, or None where its one element repeats."""

    source: ir.Value
    axes: tuple[int | None, ...]


@dataclass(eq=False)
class Group:
    """One loop over `shape`. It can run in the place of its last node."""

    shape: ir.Shape
    # In execution order: elementwise nodes, or one broadcast that something else needs in memory.
    nodes: list[ir.Node] = field(default_factory=list)
    # For each value that the loop uses but does not compute, what it reads instead. Broadcasts end up here.
    reads: dict[ir.Value, Read] = field(default_factory=dict)
    # The values that are needed outside the loop.
    outputs: list[ir.Value] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"[{', '.join(node.op.name for node in self.nodes)}]"


def broadcast_source(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
    """What a value repeats, before it was broadcast or given axes of size one, and where each axis went."""
    node = value.made_by("broadcast")
    x = node.inputs[0] if node else value
    offset = value.rank - x.rank
    if reshape := x.made_by("reshape"):
        (source,) = reshape.inputs
        axes: list[int] = []
        for axis, size in enumerate(x.shape):
            if len(axes) < source.rank and size == source.shape[len(axes)]:
                axes.append(offset + axis)
            elif size != 1:
                break
        else:
            if len(axes) == source.rank:
                return source, tuple(axes)
    return x, tuple(range(offset, value.rank))


def _read(value: ir.Value) -> Read:
    source, axes = broadcast_source(value)
    places = zip(axes, source.shape, strict=True)
    return Read(source, tuple(None if size == 1 and value.shape[at] != 1 else at for at, size in places))


def elementwise_groups(graph: ir.Graph, alone: Collection[ir.Value] = ()) -> list[Group]:
    """The groups of one graph, not of its regions, in execution order. No arithmetic is done twice.

    A node joins the group that is the first to need its result, so a group never waits for itself.
    A value in `alone` is never one of a group's several outputs.
    """
    groups: dict[int, Group] = {}  # By the position of the last node.
    # For each value, the positions at which it is needed, and whether in the shape that it has.
    uses: defaultdict[ir.Value, set[tuple[int, bool]]] = defaultdict(set)
    for value in graph.outputs:
        uses[value].add((len(graph.nodes), False))
    for position, node in reversed(list(enumerate(graph.nodes))):
        if not any(value in uses for value in node.outputs):
            continue
        if not node.op.elementwise and not node.is_a("broadcast"):
            for value in node.inputs:
                uses[value].add((position, False))
            continue
        needs = uses[node.output]
        first, direct = min(needs)
        is_output = needs != {(first, True)}
        if not direct or (is_output and (node.output in alone or groups[first].outputs[0] in alone)):
            first, groups[position] = position, Group(node.output.shape)
        group = groups[first]
        group.nodes.append(node)
        group.reads.pop(node.output, None)
        if is_output:
            group.outputs.append(node.output)
        for value in node.inputs if node.op.elementwise else node.outputs:
            read = group.reads[value] = _read(value)
            uses[read.source].add((first, read.source is value))
    for group in groups.values():
        group.nodes.reverse()
        group.outputs.reverse()
    return list(groups.values())[::-1]
