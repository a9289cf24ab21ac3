"""Writes int8 levels as uint8, 128 higher, where ONNX Runtime mishandles the signed ones."""

from __future__ import annotations

import numpy as np

from exporter import ir, passes
from exporter.departures import Reproducer, for_onnxruntime
from exporter.ir import DType, Value
from exporter.passes.folding import splat_of
from exporter.passes.quantization.finding import behind_views, is_quantized
from exporter.passes.rewrite import Rewritten, rewrite
from exporter.passes.stored import STORED, Weight, weight_of

from .quantization import known_elements

_ROUNDED = "torch.fake_quantize_per_tensor_affine"
SIGNED_ACTIVATIONS = for_onnxruntime(
    "signed-activations",
    "ONNX Runtime makes uint8 of int8 activations, and leaves the old type on the nodes that it has added.",
    "uint8 levels and zero points, 128 higher.",
    "ONNX Runtime cannot load a model that moves int8 activations, as a pool or a reshape does",
    needs={"onnx": ["uint8"]},
    reproducer=Reproducer(
        "onnx",
        f"lambda x: {_ROUNDED}(x, 0.1, 3, -128, 127).flatten().sin()",
        "torch.randn(2, 3)",
        only="on x86",
    ),
)
SATURATING_PRODUCTS = for_onnxruntime(
    "saturating-products",
    "Without VNNI, ONNX Runtime's kernels for uint8 times int8 add each two products in 16 bits.",
    "uint8 weights, where they lie beyond 64 and meet quantised activations.",
    "quantised convolutions and products are far off on processors without VNNI",
    needs={"onnx": ["uint8"]},
    reproducer=Reproducer(
        "onnx",
        f"lambda x, w=torch.rand(64, 8), q={_ROUNDED}: q(x, 0.004, 0, 0, 255) @ q(w, 0.008, 0, -128, 127)",
        "torch.rand(4, 64)",
        only="on x86 without VNNI",
    ),
)
# Two products of a uint8 and a weight up to this size fit 16 bits.
LARGEST_SAFE_WEIGHT = 64


def to_unsigned_levels(graph: ir.Graph) -> ir.Graph:
    def rule(node: ir.Node) -> Rewritten:
        if node.is_a("dequantize"):
            return _activation(*node.inputs)
        if not node.is_a("conv", "linear", "matmul") or not behind_views(node.inputs[0]).made_by(
            "dequantize"
        ):
            return None
        weight = _weight(node.inputs[1])
        return None if weight is None else node.op(node.inputs[0], weight, *node.inputs[2:], **node.attrs)

    return (
        passes.remove_dead_code(passes.merge_common_subexpressions(rewrite(graph, rule)))
        if is_quantized(graph)
        else graph
    )


def _activation(x: Value, scale: Value, *zero: Value) -> Value | None:
    source = x.made_by("quantize") if x.dtype is DType.I8 and not scale.rank else None
    before, after = splat_of(source.inputs[2]) if source else None, splat_of(zero[0]) if zero else 0
    if (
        source is None
        or before is None
        or after is None
        or source.inputs[1].rank
        or not SIGNED_ACTIVATIONS.applies()
    ):
        return None
    ends = source.attrs["low"] + 128, source.attrs["high"] + 128
    levels = ir.quantize(source.inputs[0], source.inputs[1], ir.constant(before + 128, DType.U8), *ends)
    return ir.dequantize(levels, scale, ir.constant(after + 128, DType.U8))


def _weight(value: Value) -> Value | None:
    node = value.node
    if node and node.has(ir.Trait.VIEW):
        inner = _weight(node.inputs[0])
        return None if inner is None else node.op(inner, **node.attrs)
    if not node or not node.is_a("dequantize") or node.inputs[0].dtype is not DType.I8:
        return None
    x, scale, *zero = node.inputs
    weight, point = (
        weight_of(x),
        known_elements(zero[0]) if zero else np.zeros([int(n) for n in scale.shape], np.int8),
    )
    if weight is None or point is None:
        return None
    largest = max(-int(weight.array.min(initial=0)), int(weight.array.max(initial=0)))
    if largest <= LARGEST_SAFE_WEIGHT or not SATURATING_PRODUCTS.applies():
        return None
    levels = STORED(weight=Weight(f"{weight.name}.unsigned", weight.array.view(np.uint8) ^ 128))
    return ir.dequantize(levels, scale, ir.constant(np.asarray(point).view(np.uint8) ^ 128))
