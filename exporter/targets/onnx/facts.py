"""Facts about values, which show where a work-around for a runtime's fault is not needed."""

from __future__ import annotations

import functools

from exporter import ir
from exporter.passes.folding import splat_of

# Operations that ignore the sign of a zero operand, or leave the sign of a zero result unspecified.
_BLIND_TO_ZERO_SIGN = ir.op_names(
    *(name for name, op in ir.OPS.items() if ir.Trait.COMPARISON in op.traits),
    *("abs", "exp", "log", "cos", "logistic", "maximum", "minimum"),
    *("reduce_sum", "reduce_mean", "argmax", "argmin", "matmul", "linear", "attention", "avg_pool"),
    *("softmax", "log_softmax", "layer_norm", "batch_norm", "conv", "conv_transpose"),
)
# Operations whose accumulated rounding error hides a small absolute error in an operand.
_LAYERS = ir.op_names("matmul", "linear", "attention", "conv", "conv_transpose", "conv_weight_grad")


class Facts:
    """About the uses of the values of one graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def signed_zeros(self) -> set[ir.Value]:
        """The values in which a result could tell -0.0 from 0.0."""
        return self._reaching_a_result(past=_BLIND_TO_ZERO_SIGN)

    def _reaching_a_result(self, past: frozenset[str]) -> set[ir.Value]:
        """The values with a path to a result that goes through none of those operations."""
        visible = set(self._graph.outputs)
        for node in reversed(self._graph.nodes):
            if node.op.name not in past and not visible.isdisjoint(node.outputs):
                visible.update(node.inputs)
        return visible

    @functools.cached_property
    def normalised(self) -> set[ir.Value]:
        """The values that go into a layer norm."""
        return {node.inputs[0] for node in self._graph.nodes if node.is_a("layer_norm")}

    @functools.cached_property
    def gates(self) -> set[ir.Value]:
        """The logistics that only ever multiply their own argument, as in SiLU, on the way into a layer."""
        found = {node.output for node in self._graph.nodes if node.is_a("logistic")}
        for node in self._graph.nodes:
            for value in node.inputs:
                if value in found and not (node.is_a("mul") and _is_gated(node, value)):
                    found.remove(value)
        return found - self._reaching_a_result(past=_LAYERS)


def _is_gated(product: ir.Node, gate: ir.Value) -> bool:
    assert gate.node is not None
    (argument,) = gate.node.inputs
    scaled = argument.made_by("mul")
    if scaled and splat_of(scaled.inputs[1]) is not None and scaled.inputs[0] in product.inputs:
        return True
    return argument in product.inputs


def is_rectified(value: ir.Value) -> bool:
    """Whether no element is below zero."""
    node = value.made_by("maximum")
    return node is not None and any(splat_of(operand) == 0 for operand in node.inputs)


def may_be_empty(*sizes: ir.Size) -> bool:
    return any(ir.sizes.bounds(size)[0] <= 0 for size in sizes)
