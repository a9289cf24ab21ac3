"""Reads signs on a target that cannot reinterpret a float's bits, and so cannot tell a NaN's."""

from __future__ import annotations

from exporter import ir

from ..rewrite import Rewritten, rewrite_nodes


def check_nan_signs(graph: ir.Graph, target: str) -> ir.Graph:
    def by_arithmetic(_: ir.Node, node: ir.Node) -> Rewritten:
        (x,) = node.inputs
        ir.require(~ir.is_nan(x), f"{target} cannot read the sign of a NaN")
        return ir.sign_bit(x)

    return rewrite_nodes(graph, {node for node in graph.walk() if node.is_a("stored_sign")}, by_arithmetic)
