"""Keeps IREE from fusing a reduction with a loop that reads its result along two different axes."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir
from exporter.ir import Trait
from exporter.passes.reshapes import kept_axes, long_axes
from exporter.passes.rewrite import replace

from .departures import CROSSED_REDUCTIONS
from .forms import CONVOLUTION, POOLING, PRODUCT, WINDOW_WINNER
from .writes import COLLECT

# For each reduction that a value is made from, element by element: where each of its long axes has gone.
Lineage = dict[ir.Value, tuple[int, ...]]

# Linalg's own operations that have reduction loops.
_REDUCING = (PRODUCT, CONVOLUTION, POOLING, COLLECT, WINDOW_WINNER)
_MOST_FOLLOWED = 32  # The latest reductions. A residual stream would otherwise carry those of every layer.


def _moves(node: ir.Node, x: ir.Value) -> dict[int, int] | None:
    """Where the operand's axes are in the result, if IREE can fuse through the node."""
    result = node.outputs[0]
    if node.op.elementwise or node.is_a("broadcast"):
        return {axis: axis + result.rank - x.rank for axis in range(x.rank)}
    if node.is_a("transpose"):
        return {axis: place for place, axis in enumerate(node.attrs["permutation"])}
    return kept_axes(x.shape, result.shape) if node.is_a("reshape") else None


def _crossed(graph: ir.Graph) -> set[ir.Value]:
    lineages: dict[ir.Value, Lineage] = {}
    crossed = set()
    for node in graph.nodes:
        lineage: Lineage = {}
        if node.has(Trait.REDUCTION) or node.op in _REDUCING:
            lineage[node.output] = tuple(long_axes(node.output.shape))
        for x in node.inputs:
            if lineages.get(x) and (moves := _moves(node, x)) is not None:
                for root, axes in lineages[x].items():
                    moved = tuple(moves[axis] for axis in axes)
                    if lineage.setdefault(root, moved) != moved:
                        crossed.add(root)
        if lineage:
            lineages[node.outputs[0]] = dict(list(lineage.items())[-_MOST_FOLLOWED:])
    return crossed


def separate_crossings(graph: ir.Graph) -> ir.Graph:
    """Reverses twice each reduction result that is read along two axes, which blocks the fusion."""

    def separated(node: ir.Node) -> Callable[..., ir.Value]:
        def build(*operands: ir.Value) -> ir.Value:
            result = node.op(*operands, **node.attrs)
            axes = long_axes(result.shape)[:1]
            return ir.reverse(ir.reverse(result, axes), axes)

        return build

    roots = [value.node for value in _crossed(graph) if value.node and CROSSED_REDUCTIONS.applies()]
    return replace(graph, {node: (separated(node), node.inputs) for node in roots}) if roots else graph
