"""Expands the nodes that a target does not support, and refuses those that cannot be expanded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from exporter import ir
from exporter.errors import Refusal, UnsupportedError

from .rewrite import Rewritten, Rule, revisit, rewrite

_DEEPEST_EXPANSION = 48


def refuse(refusals: Sequence[Refusal]) -> UnsupportedError:
    advice = "Try another target or dtype, or rewrite these lines of the model with other operators."
    return UnsupportedError.listing(refusals, advice)


def refusal_of(node: ir.Node, reason: str) -> Refusal:
    return Refusal(node.origin.aten or node.op.name, reason, str(node.origin))


def own_expansion(node: ir.Node) -> Rewritten:
    return None if node.op.expand is None else node.op.expand(*node.inputs, **node.attrs)


def legalize(
    graph: ir.Graph,
    target: str,
    supports: Callable[[ir.Node], bool],
    alternative: Rule,
    last_resorts: Sequence[Rule] = (),
    why_not: Callable[[ir.Node], str] = lambda node: "",
) -> ir.Graph:
    """A graph of supported nodes.

    For any other node, `alternative` is tried, then the operation's own expansion, then each of the
    `last_resorts`. The first whose nodes can all be legalised in their turn is taken.
    """
    refusals: dict[tuple[ir.Origin, str], Refusal] = {}
    expanding: list[object] = []

    def expand(node: ir.Node) -> Rewritten:
        if supports(node):
            return None
        types = [value.type for value in (*node.inputs, *node.outputs)]
        key = node.op, types, [attr for attr in node.attrs.values() if isinstance(attr, (int, str, tuple))]
        if key in expanding or len(expanding) > _DEEPEST_EXPANSION:
            raise ir.Inexpressible("")  # Expansions may be written in terms of each other.
        built, reason = ir.cursor().graph.nodes, ""
        mark = len(built)
        expanding.append(key)
        try:
            for way in (alternative, own_expansion, *last_resorts):
                try:
                    if (result := way(node)) is not None:
                        return revisit(mark, ir.as_values(result), expand)
                except ir.Inexpressible as error:
                    reason = reason or ("" if way in last_resorts else str(error))
                del built[mark:]
        finally:
            expanding.pop()
        listed = ", ".join(dict.fromkeys(map(str, types)))
        raise ir.Inexpressible(why_not(node) or reason or f"{target} has no {node.op.name} for {listed}")

    def expand_or_note(node: ir.Node) -> Rewritten:
        try:
            return expand(node)
        except ir.Inexpressible as error:
            refusals.setdefault((node.origin, node.op.name), refusal_of(node, str(error)))
            return None

    result = rewrite(graph, expand_or_note)
    if refusals:
        raise refuse(list(refusals.values()))
    return result
