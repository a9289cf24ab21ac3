"""Makes results of the data-dependent sizes that a caller must know."""

from __future__ import annotations

from collections.abc import Sequence

from exporter import ir


def sizes_to_report(graph: ir.Graph, padded: bool) -> list[str]:
    """The data-dependent symbols in the scope's assumptions and, if `padded`, in the results' shapes."""
    names = graph.scope.assumed_symbols()
    if padded:
        names = names.union(*(ir.sizes.symbols_of(size) for value in graph.outputs for size in value.shape))
    return [name for name, symbol in graph.scope.symbols.items() if name in names and symbol.example is None]


def report_sizes(graph: ir.Graph, names: Sequence[str]) -> ir.Graph:
    """The graph with one more int64 scalar result for each name."""
    result = ir.Graph(graph.scope, graph.inputs, list(graph.nodes), list(graph.outputs))
    with ir.building(result):
        result.outputs += [ir.constant(graph.scope[name]) for name in names]
    return result
