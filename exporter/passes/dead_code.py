"""Removes nodes whose results nothing uses. Checks stay."""

from __future__ import annotations

from exporter import ir


def remove_dead_code(graph: ir.Graph) -> ir.Graph:
    """Works in place. Inputs stay, since they are the signature."""
    needed, kept = set(graph.outputs), []
    # A size that depends on data is used by name, and keeps the node that defines it.
    tracks_sizes = bool(graph.scope.unknown_symbols())
    sizes = graph.scope.assumed_symbols()
    for node in reversed(graph.nodes):
        if (
            not needed.isdisjoint(node.outputs)
            or node.can_fail
            or (tracks_sizes and _defines_any(node, sizes))
        ):
            needed.update(node.inputs)
            kept.append(node)
            for region in node.regions:
                remove_dead_code(region)
            for user in ir.Graph(graph.scope, nodes=[node]).walk() if tracks_sizes else ():
                sizes.update(*map(ir.sizes.symbols_of, user.symbolic_sizes()))
    graph.nodes = kept[::-1]
    return graph


def _defines_any(node: ir.Node, names: set[str]) -> bool:
    return "defines" in node.attrs and str(node.attrs["defines"]) in names
