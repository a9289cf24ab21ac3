"""Wraps the composites that the user asked to keep, each with a function that says what it means."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from exporter import ir, passes
from exporter.ir.sizes import map_sizes, symbols_of
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Target
from exporter.targets.mlir import NativeOp

from .forms import to_forms
from .products import round_products

COMPOSITE = NativeOp("composite")


@dataclass(eq=False)
class Decomposition:
    """The function takes the graph's inputs, and then the symbols that their shapes do not give."""

    graph: ir.Graph = field(repr=False)
    symbols: tuple[str, ...]


def wrap_composites(target: Target, graph: ir.Graph, keep: frozenset[str]) -> ir.Graph:
    if not keep:
        return graph
    known: dict[Hashable, Decomposition] = {}

    def allowed(node: ir.Node) -> bool:
        return node.op.name in keep or target.supports(node)

    def decompose(node: ir.Node) -> Decomposition:
        expand, types = node.op.expand, [value.type for value in node.inputs]
        assert expand is not None
        body = ir.build(lambda *operands: expand(*operands, **node.attrs), types)
        # No early passes: they could fuse the body into the very composite that it explains.
        body = passes.optimize(passes.legalize(body, target.name, allowed, target.rewrite), allowed)
        body = to_forms(passes.rewrite(round_products(body), wrap))
        given = {size for type in types for size in type.shape}
        needed = set().union(*(symbols_of(size) for size in _sizes(body) if size not in given))
        symbols = tuple(sorted(name for name in needed if graph.scope[name] not in given))
        return Decomposition(body, symbols)

    def wrap(node: ir.Node) -> Rewritten:
        if node.op.name not in keep or target.supports(node):
            return None
        key = (node.op, tuple(value.type for value in node.inputs), tuple(node.attrs.items()))
        if key not in known:
            known[key] = decompose(node)
        return COMPOSITE(
            *node.inputs,
            name=node.op.name,
            config=node.attrs,
            decomposition=known[key],
            result=tuple(value.type for value in node.outputs),
        )

    return passes.rewrite(graph, wrap)


def _sizes(graph: ir.Graph) -> Iterator[ir.Size]:
    for node in graph.walk():
        found: list[ir.Size] = [size for value in node.outputs for size in value.shape]
        map_sizes(tuple(node.attrs.values()), found.append)
        if node.op is COMPOSITE:
            found += [graph.scope[name] for name in node.attrs["decomposition"].symbols]
        yield from found
