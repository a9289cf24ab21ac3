"""Unrolls loops for a target that has them only as a last resort."""

from __future__ import annotations

import contextlib

from exporter import ir
from exporter.ir.ops.control import count_steps

from ..legalize import own_expansion
from ..rewrite import Rewritten, rewrite


def unroll_short_loops(graph: ir.Graph, most_nodes: int) -> ir.Graph:
    def unroll(node: ir.Node) -> Rewritten:
        if node.is_a("while"):
            with contextlib.suppress(ir.Inexpressible):
                count_steps(node.inputs, **node.attrs, most_nodes=most_nodes)
                return own_expansion(node)
        return None

    return rewrite(graph, unroll) if any(node.is_a("while") for node in graph.walk()) else graph
