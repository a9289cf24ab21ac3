"""Rewrites that leave ONNX fewer nodes, and bring constant weights straight to their product."""

from __future__ import annotations

import functools

import numpy as np

from exporter import ir, passes
from exporter.ir import DType, Value
from exporter.passes.folding import known_value, splat_of
from exporter.passes.patterns import Uses, substitute
from exporter.passes.rewrite import Replacement
from exporter.passes.stored import weight_of

from .facts import may_be_empty


def to_forms(graph: ir.Graph) -> ir.Graph:
    changed = substitute(substitute(graph, {"conv": [_padded_convolution]}), _MATCHERS)
    return graph if changed is graph else passes.optimize(changed)


def is_fixed(value: Value) -> bool:
    """Whether the value is a stored weight or a constant, perhaps converted or repeated."""
    node = value.made_by("convert") or value.made_by("broadcast")
    return is_fixed(node.inputs[0]) if node else bool(weight_of(value) or value.made_by("constant"))


def _product_over_any_rank(node: ir.Node, uses: Uses) -> Replacement | None:
    """PyTorch merges the batch axes before a product, and splits them again after it."""
    product, shape = node.inputs[0].made_by("matmul"), node.output.shape
    if not product or uses[product.output] > 1 or product.output.rank != 3 or len(shape) < 4:
        return None
    if shape[-2:] != product.output.shape[-2:] or not any(x.made_by("reshape") for x in product.inputs):
        return None

    def build(*operands: Value) -> Value:
        ir.cursor().origin = product.origin
        return ir.matmul(*(ir.reshape(x, shape[:-2] + x.shape[-2:]) for x in operands))

    return build, product.inputs


def _weight_as_it_is_multiplied(node: ir.Node, uses: Uses) -> Replacement | None:
    """Only `Gemm`, which takes matrices, can transpose its weight. Folding removes this transpose."""
    if not (node.attrs["transposed"] and node.output.rank > 2 and is_fixed(node.inputs[1])):
        return None
    return lambda x, weight, *bias: ir.linear(x, ir.swap_axes(weight), *bias), node.inputs


def _padded_convolution(node: ir.Node, uses: Uses) -> Replacement | None:
    pad = node.inputs[0].made_by("pad")
    if not pad or splat_of(pad.inputs[1]) != 0 or any(pad.attrs["interior"]):
        return None
    added = list(zip(pad.attrs["low"], pad.attrs["high"], strict=True))
    if (
        added[:2] != [(0, 0)] * 2
        or not ir.is_static(sum(added, ()))
        or may_be_empty(*pad.inputs[0].shape[2:])
    ):
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(added[2:], node.attrs["padding"], strict=True))
    return functools.partial(node.op, **node.attrs | {"padding": padding}), (pad.inputs[0], *node.inputs[1:])


def _taking_everything(node: ir.Node, uses: Uses) -> Replacement | None:
    """Masks are often indexed by `arange`."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    places = known_value(indices) if indices.numel == x.shape[axis] else None
    if places is None or (places.reshape(-1) != np.arange(places.size)).any():
        return None
    return functools.partial(ir.reshape, shape=node.output.shape), (x,)


def _normalised_convolution(node: ir.Node, uses: Uses) -> Replacement | None:
    x, *statistics = node.inputs
    conv = x.made_by("conv")
    if not conv or uses[x] > 1 or x.dtype not in (DType.F32, DType.F64):
        return None
    if uses[conv.inputs[1]] > 1 or not all(map(is_fixed, (*conv.inputs[1:], *statistics))):
        return None

    def build(scale: Value, shift: Value, mean: Value, variance: Value, *operands: Value) -> Value:
        image, weight, *bias = operands
        gain = scale / ir.sqrt(variance + node.attrs["epsilon"])
        offset = (functools.reduce(ir.add, bias, -mean)) * gain + shift
        ir.cursor().origin = conv.origin
        return conv.op(image, weight * ir.along(gain, 0, weight.rank), offset, **conv.attrs)

    return build, (*statistics, *conv.inputs)


_MATCHERS = ir.OpTable(
    reshape=[_product_over_any_rank],
    linear=[_weight_as_it_is_multiplied],
    take=[_taking_everything],
    batch_norm=[_normalised_convolution],
)
