"""Unrolls loops for a target that lacks them, or has them only as a last resort."""

from __future__ import annotations

import dataclasses

from exporter import ir
from exporter.ir.ops.control import count_steps

from ..dead_code import remove_dead_code
from ..rewrite import Rewritten, rewrite
from ..stacks import stacks_of


def unroll_short_loops(graph: ir.Graph, most_nodes: int) -> ir.Graph:
    def unroll(node: ir.Node) -> Rewritten:
        if not node.is_a("while"):
            return None
        try:
            return _unrolled(node, count_steps(node.inputs, **node.attrs, most_nodes=most_nodes))
        except ir.Inexpressible:
            return None

    return rewrite(graph, unroll) if any(node.is_a("while") for node in graph.walk()) else graph


def _unrolled(loop: ir.Node, steps: int) -> list[ir.Value]:
    """Stacked rows are joined once at the end, since writing each would copy all the others."""
    body, stacks = loop.attrs["body"], stacks_of(loop) if steps else {}
    outputs = [stacks[place].row if place in stacks else value for place, value in enumerate(body.outputs)]
    body = remove_dead_code(dataclasses.replace(body, outputs=outputs))
    state = list(loop.inputs)
    rows: dict[int, list[ir.Value]] = {place: [] for place in stacks}
    for _ in range(steps):
        for place, value in enumerate(ir.inline(body, state)):
            if place in stacks:
                rows[place].append(value)
            else:
                state[place] = value
    for place, stack in stacks.items():
        state[place] = ir.concat(rows[place][:: -1 if stack.backwards else 1], 0)
    return state[: len(outputs)]
