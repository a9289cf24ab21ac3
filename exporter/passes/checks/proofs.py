"""Removes the checks that cannot fail, and turns those that only sizes decide into limits on the sizes."""

from __future__ import annotations

from collections.abc import Collection

from exporter import ir
from exporter.ir import Trait, Value
from exporter.ir.sizes import at_most, example, restrict

from ..common_subexpressions import merge_common_subexpressions
from ..dead_code import remove_dead_code
from ..ranges import Range, Ranges
from ..rewrite import Rewritten, rewrite_nodes
from .departures import SAFE_OPERANDS


def prove_checks(graph: ir.Graph) -> ir.Graph:
    ranges, always_run = Ranges(graph), set(graph.nodes)
    proved = {
        node
        for node in graph.walk()
        if node.has(Trait.CHECKS)
        and (_cannot_fail(node, ranges) or (node in always_run and _limit_sizes(node, ranges)))
    }
    return merge_common_subexpressions(drop_checks(graph, proved, clamps=False)) if proved else graph


def drop_checks(graph: ir.Graph, checks: Collection[ir.Node] | None = None, clamps: bool = True) -> ir.Graph:
    """The graph without these checks, or without any. With `clamps`, checked values are still clamped."""

    def unchecked(_: ir.Node, node: ir.Node) -> Rewritten:
        if node.is_a("require"):
            return ir.constant(True)
        (x,) = node.inputs
        return ir.clamp(x, node.attrs["low"], node.attrs["high"]) if clamps and SAFE_OPERANDS.applies() else x

    chosen = {node for node in graph.walk() if node.has(Trait.CHECKS)} if checks is None else checks
    return remove_dead_code(rewrite_nodes(graph, chosen, unchecked)) if chosen else graph


def _allowed(check: ir.Node) -> Range:
    return Range(check.attrs["low"], check.attrs["high"]) if check.is_a("in_range") else Range(1, 1)


def _cannot_fail(check: ir.Node, ranges: Ranges) -> bool:
    (x,) = check.inputs
    return 0 in x.shape or ranges[x].within(*_allowed(check)) or _passes_on_constants(check)


def _passes_on_constants(check: ir.Node) -> bool:
    """Runs a check on a table that the graph computes from nothing, such as one of relative positions."""
    pending, ordered = [(check, False)], dict[ir.Node, None]()
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            sources = [value.node for value in node.inputs if value.node]
            if len(sources) < len(node.inputs) or node.regions or node.symbolic_sizes():
                return False
            pending += [(node, True), *((source, False) for source in sources)]
    try:
        ir.interpret(ir.Graph(nodes=list(ordered)), [])
    except (IndexError, ir.CheckFailure, ir.Inexpressible):
        return False
    return True


def _limit_sizes(check: ir.Node, ranges: Ranges) -> bool:
    """Replaces the check by conditions on the inputs' sizes, if those say the same and the example passes."""
    (x,) = check.inputs
    if not (check.is_a("in_range") and _reaches_both_ends(x, ranges)):
        return False
    found, allowed = ranges[x], _allowed(check)
    excesses = [allowed.low - found.low, found.high - allowed.high]
    if any((seen := example(excess)) is None or seen > 0 for excess in excesses):
        return False
    for excess in excesses:
        restrict(excess)
    return True


def _reaches_both_ends(x: Value, ranges: Ranges) -> bool:
    """Whether, in every call, some element has the lowest value of the range and some the highest."""
    while (node := x.node) is not None and at_most(1, x.numel):
        if node.has(Trait.SOURCE):
            return True
        if ranges[x] != ranges.unwrapped(x) or any(operand.dtype.is_float for operand in node.inputs):
            return False
        varying = [operand for operand in node.inputs if ranges[operand].low != ranges[operand].high]
        is_monotonic = node.is_a("convert", "add", "sub", "neg") or (
            node.is_a("mul") and all(at_most(0, ranges[operand].low) for operand in node.inputs)
        )
        if len(varying) > 1 or not (is_monotonic or (node.has(Trait.VIEW) and not node.is_a("slice"))):
            return False
        if not varying:
            return True
        (x,) = varying
    return False
