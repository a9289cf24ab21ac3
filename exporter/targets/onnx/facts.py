"""Facts about values, which show where a departure is not needed or several nodes can share an operator."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict

from exporter import ir
from exporter.ir import Trait
from exporter.passes.folding import splat_of
from exporter.passes.ranges import Ranges

from .functions import CLIP, RELU, SILU

# Operations that ignore the sign of a zero operand, or leave the sign of a zero result unspecified.
_BLIND_TO_ZERO_SIGN = ir.op_names(
    *(name for name, op in ir.OPS.items() if Trait.COMPARISON in op.traits),
    *("abs", "exp", "log", "cos", "logistic", "maximum", "minimum", RELU.name, CLIP.name),
    *("reduce_sum", "reduce_mean", "argmax", "argmin", "matmul", "linear", "attention", "avg_pool"),
    *("softmax", "log_softmax", "layer_norm", "batch_norm", "group_norm", "conv", "conv_transpose"),
)
# Operations whose accumulated rounding error hides a small absolute error in an operand.
_LAYERS = ir.op_names("matmul", "linear", "attention", "conv", "conv_transpose", "conv_weight_grad")
_NORMS = ir.op_names("batch_norm", "layer_norm", "group_norm")


class Facts:
    """About the uses of the values of one graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.ranges = Ranges()

    @functools.cached_property
    def uses(self) -> Counter[ir.Value]:
        return Counter(
            [*(value for node in self._graph.nodes for value in node.inputs), *self._graph.outputs]
        )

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
    def gates(self) -> set[ir.Value]:
        """The SiLUs, and the logistics that only multiply their own argument, on the way into a layer."""
        found = {node.output for node in self._graph.nodes if node.is_a("logistic")}
        for node in self._graph.nodes:
            for value in node.inputs:
                if value in found and not (node.is_a("mul") and _is_gated(node, value)):
                    found.remove(value)
        found.update(node.output for node in self._graph.nodes if node.op is SILU)
        return found - self._reaching_a_result(past=_LAYERS)

    @functools.cached_property
    def splits(self) -> dict[ir.Node, tuple[int, tuple[ir.Size, ...], int]]:
        """For each slice among several that tile one axis: that axis, all their sizes, and its own place."""
        siblings: defaultdict[tuple[ir.Value, int], list[ir.Node]] = defaultdict(list)
        for node in self._graph.nodes:
            if node.is_a("slice") and set(node.attrs["steps"]) == {1}:
                pairs = enumerate(zip(node.inputs[0].shape, node.output.shape, strict=True))
                cut = [axis for axis, (whole, part) in pairs if whole != part]
                if len(cut) == 1 and ir.is_static((*node.attrs["starts"], node.output.shape[cut[0]])):
                    siblings[node.inputs[0], cut[0]].append(node)
        found: dict[ir.Node, tuple[int, tuple[ir.Size, ...], int]] = {}
        for (whole, axis), nodes in siblings.items():
            nodes.sort(key=lambda node: node.attrs["starts"][axis])
            edges = [0, *(node.attrs["limits"][axis] for node in nodes)]
            if edges == [*(node.attrs["starts"][axis] for node in nodes), whole.shape[axis]]:
                sizes = tuple(node.output.shape[axis] for node in nodes)
                found |= {node: (axis, sizes, place) for place, node in enumerate(nodes)}
        return found


def _is_gated(product: ir.Node, gate: ir.Value) -> bool:
    assert gate.node is not None
    (argument,) = gate.node.inputs
    scaled = argument.made_by("mul")
    return bool(scaled and splat_of(scaled.inputs[1]) is not None and scaled.inputs[0] in product.inputs)


def follows_a_layer(value: ir.Value, sums: int = 2) -> bool:
    """Whether the value is a layer's result, or a residual sum with one. Engines fuse activations there."""
    node = value.node
    if node and sums and node.is_a("add", "reshape", "convert"):
        return any(follows_a_layer(operand, sums - 1) for operand in node.inputs)
    return node is not None and (node.op.name in _LAYERS or node.op.name in _NORMS)


def may_be_nan(value: ir.Value) -> bool:
    node, number = value.node, splat_of(value)
    if not value.dtype.is_float or number is not None:
        return number is not None and math.isnan(number)
    if node and (node.is_a("convert") or node.has(Trait.VIEW)):
        return may_be_nan(node.inputs[0])
    if node and node.is_a("add", "sub") and all(map(is_on_levels, node.inputs)):
        return False
    return not (node and node.is_a("iota")) and not is_on_levels(value)


def is_on_levels(value: ir.Value) -> bool:
    """Whether the value is integers times a known scale, and so finite."""
    node = value.made_by("dequantize")
    scale = splat_of(node.inputs[1]) if node and node.inputs[0].dtype.is_integer else None
    return scale is not None and abs(scale) < 1e28


def is_rectified(value: ir.Value) -> bool:
    """Whether no element is below zero."""
    node = value.node
    return node is not None and (node.op is RELU or (node.op is CLIP and node.attrs["low"] >= 0))


def may_be_empty(*sizes: ir.Size) -> bool:
    return any(ir.sizes.bounds(size)[0] <= 0 for size in sizes)


def has_elements(node: ir.Node) -> bool:
    return all(0 not in value.shape for value in node.inputs)
