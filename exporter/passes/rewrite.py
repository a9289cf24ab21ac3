"""Rebuilds a graph node by node. Most passes are written with these functions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from exporter import ir
from exporter.ir.ops.checks import same_type

# The values that replace a node's results, or None to keep the node.
Rewritten: TypeAlias = ir.Value | Sequence[ir.Value] | None
# Gets a node whose operands are already in the new graph, and builds its replacement.
Rule: TypeAlias = Callable[[ir.Node], Rewritten]
# Builds a node's result anew from earlier values.
Replacement = tuple[Callable[..., ir.Value | Sequence[ir.Value]], Sequence[ir.Value]]


def rewrite(graph: ir.Graph, rule: Rule, *, again: bool = False) -> ir.Graph:
    """A new graph in which `rule` has replaced nodes, inside regions too.

    With `again`, the rule also sees the nodes that it builds, so it must make progress.
    """
    result = ir.Graph(graph.scope)
    new = {value: result.add_input(value.type, value.name) for value in graph.inputs}
    with ir.building(result):
        _replay(graph.nodes, new, rule, again)
    result.outputs = [new[value] for value in graph.outputs]
    return result


def rewrite_nodes(
    graph: ir.Graph, chosen: Collection[ir.Node], rule: Callable[[ir.Node, ir.Node], Rewritten]
) -> ir.Graph:
    """`rewrite` for nodes that an analysis chose. The rule gets the original node, and then its copy."""
    if not chosen:
        return graph
    originals = _regions_first(graph)
    return rewrite(graph, lambda node: rule(old, node) if (old := next(originals)) in chosen else None)


def _regions_first(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes in the order in which `rewrite` shows them to its rule."""
    for node in graph.nodes:
        for region in node.regions:
            yield from _regions_first(region)
        yield node


def replace(graph: ir.Graph, replacements: Mapping[ir.Node, Replacement]) -> ir.Graph:
    """A new graph in which nodes that were chosen beforehand are replaced."""
    result = ir.Graph(graph.scope)
    new = {value: result.add_input(value.type, value.name) for value in graph.inputs}
    with ir.building(result) as cursor:
        for old in graph.nodes:
            if old in replacements:
                build, operands = replacements[old]
                cursor.origin = old.origin
                results = ir.as_values(build(*(new[value] for value in operands)))
                new.update(zip(old.outputs, results, strict=True))
            else:
                _replay([old], new, lambda _: None, again=False)
    result.outputs = [new[value] for value in graph.outputs]
    return result


def copy_nodes(graph: ir.Graph, arguments: dict[ir.Value, ir.Value]) -> list[ir.Value]:
    """Builds the graph's nodes in the current one, on these values for its inputs. Gives its results."""
    _replay(graph.nodes, arguments, lambda _: None, again=False)
    return [arguments[value] for value in graph.outputs]


def revisit(mark: int, results: Sequence[ir.Value], rule: Rule, again: bool = False) -> list[ir.Value]:
    """Apply the rule to the current graph's nodes from position `mark` on. Gives the results' new values."""
    built = ir.cursor().graph.nodes
    fresh, new = built[mark:], dict[ir.Value, ir.Value]()
    del built[mark:]
    _replay(fresh, new, rule, again)
    return [new.get(value, value) for value in results]


def _replay(nodes: list[ir.Node], new: dict[ir.Value, ir.Value], rule: Rule, again: bool) -> None:
    cursor = ir.cursor()
    built = cursor.graph.nodes
    for old in nodes:
        cursor.origin = old.origin
        attrs = old.attrs
        if old.regions:
            attrs = {
                k: rewrite(v, rule, again=again) if isinstance(v, ir.Graph) else v for k, v in attrs.items()
            }
        node = ir.Node(old.op, tuple([new.get(value, value) for value in old.inputs]), attrs, old.origin)
        node.outputs = tuple([ir.Value(value.type, node) for value in old.outputs])
        mark = len(built)
        replacement = rule(node)
        if replacement is None:
            del built[mark:]
            built.append(node)
            new.update(zip(old.outputs, node.outputs, strict=True))
            continue
        results = ir.as_values(replacement)
        if again and len(built) > mark:
            results = revisit(mark, results, rule, again)
        for value, result in zip(old.outputs, results, strict=True):
            same_type(value.type, result.type)
            new[value] = result
