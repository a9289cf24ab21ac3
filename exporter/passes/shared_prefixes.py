"""Keeps two concatenations from beginning alike."""

from __future__ import annotations

from exporter import ir
from exporter.departures import Reproducer, for_iree

from .rewrite import Rewritten, rewrite

SHARED_PREFIXES = for_iree(
    "shared-prefixes",
    "IREE fills a concatenation part by part, in place. It merges the first steps of two that begin alike, "
    "and can then let one overwrite the other, as in the two gate gradients of a GRU.",
    "Padding and a selection for the second concatenation.",
    "two concatenations with the same first operand may be wrong on IREE",
    needs={"linalg": ["tensor.pad", "arith.select", "arith.cmpi", "linalg.index"]},
    reproducer=Reproducer("linalg", "nn.GRUCell(1, 1)", "torch.ones(1, 1, requires_grad=True)", True),
)


def unshare_prefixes(graph: ir.Graph) -> ir.Graph:
    seen: set[tuple[ir.Value, ir.Size]] = set()

    def rule(node: ir.Node) -> Rewritten:
        if not node.is_a("concat"):
            return None
        first = node.inputs[0]
        while reshape := first.made_by("reshape"):
            first = reshape.inputs[0]
        key = first, node.output.numel
        if key in seen and SHARED_PREFIXES.applies():
            return _by_selection(node)
        seen.add(key)
        return None

    count = sum(node.is_a("concat") for node in graph.walk())
    return rewrite(graph, rule, again=True) if count > 1 else graph


def _by_selection(node: ir.Node) -> ir.Value:
    """The first part in its place, and the others, joined, in theirs."""
    (first, *others), axis = node.inputs, node.attrs["axis"]
    rest, start = ir.concat(others, axis), first.shape[axis]
    placed = ir.pad_axis(first, axis, 0, rest.shape[axis]), ir.pad_axis(rest, axis, start, 0)
    return ir.select(ir.positions(node.output.shape, axis) < start, *placed)
