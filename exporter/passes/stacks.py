"""Finds the results of a counted loop that are filled one row in each step, as a scan's are.

A target that copies a tensor to write to it would take quadratic time for those.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from exporter import ir
from exporter.ir import Size, Trait, Value

from .folding import splat_of
from .ranges import counter_limit
from .rewrite import rewrite_nodes

_FILL_ROW = ir.OPS["put"].variant(Trait.FILLS_ROW)


class Stack(NamedTuple):
    row: Value  # A value of the body, with a first axis of size 1.
    backwards: bool


def stacks_of(loop: ir.Node) -> dict[int, Stack]:
    """By their places among the loop's results. Every row is written, and no step reads one."""
    test, body, limit = loop.attrs["test"], loop.attrs["body"], counter_limit(loop)
    if limit is None or splat_of(loop.inputs[0]) != 0 or (steps := _line(limit, None)) is None:
        return {}
    uses = collections.Counter(value for node in (*test.nodes, *body.nodes) for value in node.inputs)
    uses.update(body.outputs)
    count, found = steps[1], {}
    for place, result in enumerate(body.outputs):
        write = result.made_by("put")
        if write is None or write.attrs != {"axis": 0, "combine": "set"} or result.shape[0] != count:
            continue
        table, index, row = write.inputs
        is_unread = uses[table] == uses[result] == 1 and not uses[test.inputs[place]]
        if table is body.inputs[place] and is_unread and index.shape == (1,):
            line = _line(index, body.inputs[0])
            if line in ((1, 0), (-1, count - 1)):
                found[place] = Stack(row, backwards=line != (1, 0))
    return found


def mark_row_writes(graph: ir.Graph) -> ir.Graph:
    """For a target that can set a row in place, where its general `put` visits every element."""
    loops = [node for node in graph.walk() if node.is_a("while")]
    writes = {loop.attrs["body"].outputs[place].node for loop in loops for place in stacks_of(loop)}
    return rewrite_nodes(graph, writes, lambda _, node: _FILL_ROW(*node.inputs, **node.attrs))


def _line(value: Value, counter: Value | None) -> tuple[int, Size] | None:
    """The slope and the offset of a single integer, as a function of the loop's counter."""
    if (node := value.node) is None:
        return (1, 0) if value is counter else None
    if (number := splat_of(value)) is not None:
        return 0, int(number)
    if node.is_a("size"):
        return 0, node.attrs["size"]
    if node.is_a("reshape"):
        return _line(node.inputs[0], counter)
    if node.is_a("sub") and (a := _line(node.inputs[0], counter)) and (b := _line(node.inputs[1], counter)):
        return a[0] - b[0], a[1] - b[1]
    return None
