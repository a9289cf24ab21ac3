"""Replaces several nodes by one that does their work, where nothing else needs their results.

Results may change in their last bits, since the one node rounds in its own way.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import TypeAlias

from numpy.polynomial import Polynomial

from exporter import ir

from .dead_code import remove_dead_code
from .folding import splat_of
from .rewrite import Replacement, replace

Uses: TypeAlias = Counter[ir.Value]

_DEEPEST_PATTERN = 6
# For each form of GELU: whether it is the approximate one, and the polynomial inside its S-shaped function.
_GELU_FORMS = ir.OpTable(
    {
        "erf": (False, (0, math.sqrt(0.5))),
        "tanh": (True, (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))),
    }
)


def fuse(graph: ir.Graph, tanh_gelu: bool = True) -> ir.Graph:
    """Without `tanh_gelu`, the approximation of GELU stays as the model spells it."""
    matchers = dict(_MATCHERS)
    if not tanh_gelu:
        matchers["mul"] = functools.partial(_gelu, curves=("erf",))
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    uses.update(graph.outputs)
    matches = ((node, matchers[node.op.name](node, uses)) for node in graph.nodes if node.op.name in matchers)
    found = {node: match for node, match in matches if match}
    return remove_dead_code(replace(graph, found)) if found else graph


def _only_source(value: ir.Value, uses: Uses, *names: str) -> ir.Node | None:
    """The node that made a value which is used just once, if it is one of these operations."""
    return value.node if value.node and value.node.is_a(*names) and uses[value] == 1 else None


def _linear_over_any_rank(node: ir.Node, uses: Uses) -> Replacement | None:
    """PyTorch merges the leading axes before a linear layer, and splits them again after it."""
    product = _only_source(node.inputs[0], uses, "linear", "matmul")
    if product is None or product.output.rank != 2 or not product.output.dtype.is_float:
        return None
    merged = product.inputs[0].made_by("reshape")
    if merged is None or node.output.rank < 3:
        return None
    if node.output.shape[-1] != product.output.shape[-1]:
        return None
    unmerged = (*node.output.shape[:-1], merged.output.shape[-1])

    def build(x: ir.Value, *weights: ir.Value) -> ir.Value:
        ir.cursor().origin = product.origin
        return ir.linear(ir.reshape(x, unmerged), *weights, **product.attrs)

    return build, (*merged.inputs, *product.inputs[1:])


def _accumulation(node: ir.Node, uses: Uses) -> Replacement | None:
    """Adding into zeros and then to a tensor, as the gradient of a tied embedding does."""
    for base, addend in (node.inputs, node.inputs[::-1]):
        write = _only_source(addend, uses, "put", "scatter")
        if write and write.attrs["combine"] == "add" and splat_of(write.inputs[0]) == 0:
            return functools.partial(write.op, **write.attrs), (base, *write.inputs[1:])
    return None


def _factors(node: ir.Node, uses: Uses, depth: int = 3) -> list[ir.Value]:
    found = []
    for value in node.inputs:
        inner = _only_source(value, uses, "mul") if depth else None
        found += _factors(inner, uses, depth - 1) if inner else [value]
    return found


def _polynomial(value: ir.Value, x: ir.Value, depth: int = _DEEPEST_PATTERN) -> Polynomial | None:
    """The value as a polynomial in x, or None."""
    if value is x:
        return Polynomial([0, 1])
    if (number := splat_of(value)) is not None:
        return Polynomial([number])
    if not depth or value.node is None or not value.node.is_a("add", "mul", "div"):
        return None
    node = value.node
    left, right = (_polynomial(operand, x, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    if node.is_a("div"):
        return left / right.coef[0] if right.degree() == 0 and right.coef[0] else None
    return left + right if node.is_a("add") else left * right


def _gelu(node: ir.Node, uses: Uses, curves: Collection[str] = _GELU_FORMS) -> Replacement | None:
    """x * 0.5 * (1 + erf(...)) or its tanh form, written out in any order."""
    if node.output.dtype is not ir.DType.F32:
        return None
    factors = _factors(node, uses)
    variables = [factor for factor in factors if splat_of(factor) is None]
    if len(variables) != 2 or [splat_of(factor) for factor in factors if factor not in variables] != [0.5]:
        return None
    for x, gate in (variables, variables[::-1]):
        raised = _only_source(gate, uses, "add")
        for term, one in (raised.inputs, raised.inputs[::-1]) if raised else ():
            if (curve := _only_source(term, uses, *curves)) and splat_of(one) == 1:
                approximate, wanted = _GELU_FORMS[curve.op.name]
                if _has_coefficients(_polynomial(curve.inputs[0], x), wanted):
                    return functools.partial(ir.gelu, approximate=approximate), (x,)
    return None


def _has_coefficients(polynomial: Polynomial | None, wanted: tuple[float, ...]) -> bool:
    if polynomial is None or len(polynomial.coef) != len(wanted):
        return False
    return all(math.isclose(a, b, rel_tol=2e-7) for a, b in zip(polynomial.coef, wanted, strict=True))


_MATCHERS = ir.OpTable[Callable[[ir.Node, Uses], Replacement | None]](
    {
        "reshape": _linear_over_any_rank,
        "add": _accumulation,
        "mul": _gelu,
    }
)
