"""Keeps a compiler from finding that all the terms of a sum or a product are equal."""

from __future__ import annotations

from exporter import ir
from exporter.departures import Reproducer, for_iree
from exporter.ir import Trait, Value

from .folding import splat_of
from .rewrite import Rewritten, rewrite_nodes

EQUAL_TERMS = for_iree(
    "equal-terms",
    "When IREE can prove that all the terms of a sum or a product are equal, it leaves most of them out.",
    "One more term, which changes nothing, for terms that come from integers or truth values. On linalg, a "
    "multiplication for the sum of one repeated value.",
    "a sum or a product of equal terms is wrong on IREE",
    reproducer=Reproducer("linalg", "lambda x: (x.long() >= 0).sum()", "torch.arange(5, dtype=torch.uint8)"),
)


def vary_terms(graph: ir.Graph) -> ir.Graph:
    # The values that a compiler might find to be filled with one number. For floats, one other than zero.
    uniform: set[Value] = set()
    chosen = set()
    for node in graph.walk():
        if _may_be_uniform(node, uniform):
            uniform.add(node.output)
        elif node.is_a("reduce_sum", "reduce_prod", "reduce_mean"):
            (terms,) = node.inputs
            if terms in uniform and splat_of(terms) is None and EQUAL_TERMS.applies():
                chosen.add(node)
    return rewrite_nodes(graph, chosen, _with_identity)


def _may_be_uniform(node: ir.Node, uniform: set[Value]) -> bool:
    if node.is_a("constant"):
        return bool(splat_of(node.output))
    if node.has(Trait.VIEW):
        return node.inputs[0] in uniform
    if not node.op.elementwise:
        return False
    if node.is_a("select") and node.output.dtype.is_float:
        return not uniform.isdisjoint(node.inputs[1:])
    is_whole = not (node.output.dtype.is_float and node.inputs[0].dtype.is_float)
    return is_whole or all(value in uniform or splat_of(value) is not None for value in node.inputs)


def _with_identity(_: ir.Node, node: ir.Node) -> Rewritten:
    (x,), axes = node.inputs, node.attrs["axes"]
    if not node.is_a("reduce_mean"):
        return node.op(ir.pad_axis(x, axes[-1], 0, 1, x.dtype.identity(node.op.combine)), axes=axes)
    total = ir.reduce_sum(ir.pad_axis(ir.convert(x, x.dtype.accumulator), axes[-1], 0, 1), axes)
    return ir.convert(total / ir.product(x.shape[axis] for axis in axes), x.dtype)
