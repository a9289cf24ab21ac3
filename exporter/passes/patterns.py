"""Finds formulas in a graph. A formula is ordinary array code, so there is no language of patterns."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from exporter import ir
from exporter.ir import Value

from . import optimize
from .dead_code import remove_dead_code
from .folding import splat_of
from .rewrite import Replacement, replace

Uses: TypeAlias = Counter[Value]
Matcher: TypeAlias = Callable[[ir.Node, Uses], Replacement | None]
Formula: TypeAlias = Callable[..., Value]

_COMMUTATIVE = ir.op_names("add", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "ne")


def substitute(graph: ir.Graph, matchers: Mapping[str, Sequence[Matcher]]) -> ir.Graph:
    """Replaces each node by the first match among those for its operation, inside regions too."""
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    uses.update(graph.outputs)
    found: dict[ir.Node, Replacement] = {}
    for node in graph.nodes:
        if node.regions:
            inner = {k: substitute(v, matchers) for k, v in node.attrs.items() if isinstance(v, ir.Graph)}
            if list(inner.values()) != node.regions:
                found[node] = functools.partial(node.op, **node.attrs | inner), node.inputs
        for matcher in matchers.get(node.op.name, ()):
            if replacement := matcher(node, uses):
                found[node] = replacement
                break
    return remove_dead_code(replace(graph, found)) if found else graph


def either_order(node: ir.Node) -> tuple[tuple[Value, ...], ...]:
    return node.inputs, node.inputs[::-1]


@functools.cache
def template(formula: Formula, dtype: ir.DType) -> ir.Graph:
    """The formula on scalars, optimised as the graphs that it is looked for in are."""
    return optimize(ir.build(formula, [ir.TensorType((), dtype)] * _arity(formula), ir.Scope()))


def _arity(formula: Formula) -> int:
    return len(inspect.signature(formula).parameters)


def operands_of(formula: Formula, value: Value, dtype: ir.DType) -> list[Value] | None:
    """The values of that dtype from which an elementwise formula computes this one, or None."""
    graph = template(formula, dtype)
    bound = _match(graph.outputs[0], value, {})
    return None if bound is None else [bound[operand] for operand in graph.inputs]


def _match(wanted: Value, value: Value, bound: dict[Value, Value]) -> dict[Value, Value] | None:
    if wanted.dtype is not value.dtype:
        return None
    if wanted.node is None:
        return bound | {wanted: value} if bound.get(wanted, value) is value else None
    if wanted.node.is_a("constant"):
        return bound if splat_of(value) == splat_of(wanted) else None
    node = value.node
    if node is None or node.op is not wanted.node.op or node.attrs != wanted.node.attrs:
        return None
    for operands in either_order(node) if node.op.name in _COMMUTATIVE else [node.inputs]:
        extended: dict[Value, Value] | None = bound
        for pair in zip(wanted.node.inputs, operands, strict=True):
            extended = None if extended is None else _match(*pair, extended)
        if extended is not None:
            return extended
    return None
