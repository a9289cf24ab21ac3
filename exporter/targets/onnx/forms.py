"""Rewrites that leave ONNX fewer nodes, and bring constant weights straight to their product."""

from __future__ import annotations

import functools

from exporter import ir, passes
from exporter.ir import DType, Value
from exporter.passes.patterns import Uses, substitute
from exporter.passes.rewrite import Replacement
from exporter.passes.stored import weight_of


def to_forms(graph: ir.Graph) -> ir.Graph:
    changed = substitute(graph, _MATCHERS)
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
    batch_norm=[_normalised_convolution],
)
