"""`QuantizeLinear` and `DequantizeLinear`, in the forms that engines fuse into integer kernels."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from exporter import ir, passes
from exporter.artifact.packing import pack_nibbles
from exporter.ir import DType, Value
from exporter.passes.folding import constant_of, splat_of
from exporter.passes.patterns import Uses, substitute
from exporter.passes.quantization.finding import behind_views, is_quantized
from exporter.passes.quantization.storage import nibble_type
from exporter.passes.rewrite import Replacement, replace
from exporter.passes.stored import STORED, Weight, weight_of

from .builder import Builder, Tensor
from .opsets import OLDEST
from .table import rule

_FLOAT8_OPSET, BLOCKED_OPSET = 19, 21


def _layout(node: ir.Node) -> dict[str, int] | None:
    """The attributes that give the scale's granularity. None if ONNX has no such granularity."""
    shape, counts = node.inputs[0].shape, node.inputs[1].shape
    varying = [axis for axis, count in enumerate(counts) if count != 1]
    if not varying:
        return {}
    if len(varying) == 1 and counts[varying[0]] == shape[varying[0]]:
        return {"axis": varying[0]}
    blocked = [axis for axis, count in enumerate(counts) if count != shape[axis]]
    if len(blocked) != 1 or not ir.is_static([shape[blocked[0]]]):
        return None
    return {"axis": blocked[0], "block_size": int(shape[blocked[0]] // counts[blocked[0]])}


def _first_opset(node: ir.Node) -> int:
    levels = node.output.dtype if node.is_a("quantize") else node.inputs[0].dtype
    if levels.bits in (4, 16) or "block_size" in (_layout(node) or ()):
        return BLOCKED_OPSET
    return _FLOAT8_OPSET if levels.is_storage else OLDEST


def known_elements(value: Value) -> np.ndarray | None:
    return weight.array if (weight := weight_of(value)) else constant_of(value)


def _parameters(b: Builder, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """An engine fuses only parameters that are initializers, so a known one is stored in its final shape."""
    layout, found = _layout(b.node), []
    assert layout is not None
    for value, tensor in zip(b.node.inputs[1:], tensors, strict=True):
        shape = value.shape if "block_size" in layout else (value.numel,) if layout else ()
        weight, array = weight_of(value), known_elements(value)
        if shape == value.shape and (weight or array is None):
            found.append(tensor)
        elif array is None:
            found.append(b.Reshape(tensor, shape))
        else:
            found.append(b.module.constant(np.array(array.reshape([int(size) for size in shape]), order="C")))
    return found


@rule(
    "quantize",
    since=_first_opset,
    when=lambda node: _layout(node) is not None and node.output.dtype.bits < 32,
)
def _quantize(b: Builder, x: Tensor, *parameters: Tensor, low: int, high: int) -> Tensor:
    dtype = b.node.output.dtype
    levels = b.QuantizeLinear(x, *_parameters(b, parameters), **_layout(b.node) or {})
    if (low, high) == (dtype.lowest, dtype.highest):
        return levels
    if dtype.bits == 8:
        return b.Clip(levels, b.scalar(low, dtype), b.scalar(high, dtype))
    return b.cast(
        b.Clip(b.cast(levels, DType.I32), b.scalar(low, DType.I32), b.scalar(high, DType.I32)), dtype
    )


def _has_dequantize(node: ir.Node) -> bool:
    x, _, *zero = node.inputs
    return _layout(node) is not None and (x.dtype is not DType.I32 or not zero or splat_of(zero[0]) == 0)


@rule("dequantize", since=_first_opset, when=_has_dequantize)
def _dequantize(b: Builder, x: Tensor, *parameters: Tensor) -> Tensor:
    layout, operands, (levels, scale, *zero) = (
        _layout(b.node) or {},
        _parameters(b, parameters),
        b.node.inputs,
    )
    if not zero and levels.dtype is DType.I8 and "block_size" not in layout and scale.type.is_static:
        # ONNX Runtime fuses a Gemm only if its weights state their zero point.
        operands.append(b.module.constant(np.zeros((int(scale.numel),) if layout else (), np.int8)))
    return b.DequantizeLinear(x, *operands, **layout)


def _product_with_levels(node: ir.Node, uses: Uses) -> Replacement | None:
    """Kernels for weights alone take `MatMul` with [in, out]. Activations in levels have `Gemm` too."""
    x, weight, *bias = node.inputs
    levels = weight.made_by("dequantize")
    if (
        levels is None
        or not weight_of(behind_views(levels.inputs[0]))
        or (x.made_by("dequantize") and x.rank == 2)
    ):
        return None

    def build(x: Value, *rest: Value) -> Value:
        operands = rest[len(bias) :]
        flipped = [
            ir.swap_axes(each) if node.attrs["transposed"] and each.rank else each for each in operands
        ]
        product = ir.linear(x, ir.dequantize(*flipped))
        return product + rest[0] if bias else product

    return build, (x, *bias, *levels.inputs)


def to_fusable_forms(graph: ir.Graph) -> ir.Graph:
    return (
        passes.optimize(substitute(graph, {"linear": [_product_with_levels]}))
        if is_quantized(graph)
        else graph
    )


def store_nibbles(graph: ir.Graph, opset: int) -> ir.Graph:
    """Stored levels that fit four bits: as int4 where they are dequantised, and otherwise as packed bytes."""
    if not is_quantized(graph):
        return graph
    users: defaultdict[Value, list[ir.Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            users[value].append(node)
    replacements: dict[ir.Node, Replacement] = {}
    for node in graph.nodes:
        weight = weight_of(node.inputs[0]) if node.is_a("dequantize", "take") else None
        if weight and node.is_a("dequantize") and opset >= BLOCKED_OPSET and _layout(node) is not None:
            points = [known_elements(zero) for zero in node.inputs[2:]]
            known = [point for point in points if point is not None]
            if len(known) == len(points) and (dtype := nibble_type(weight.array, *known)):
                replacements[node] = _as_nibbles(weight, known, dtype), node.inputs[1:2]
        elif weight and node.is_a("take") and node.attrs["axis"] < weight.array.ndim - 1:
            is_level = any(user.is_a("dequantize") for user in users[node.output])
            if is_level and weight.array.shape[-1] % 2 == 0 and (dtype := nibble_type(weight.array)):
                replacements[node] = _as_bytes(weight, node.attrs["axis"], dtype), node.inputs[1:]
    return passes.remove_dead_code(replace(graph, replacements))


def _as_nibbles(weight: Weight, zero: list[np.ndarray], dtype: DType) -> ir.Attribute:
    def build(scale: Value) -> Value:
        names = (weight.name, f"{weight.name}.zero_point")
        levels, *point = (
            STORED(weight=Weight(name, array.astype(dtype.numpy)))
            for name, array in zip(names, (weight.array, *zero), strict=False)
        )
        return ir.dequantize(levels, scale, *point)

    return build


def _as_bytes(weight: Weight, axis: int, dtype: DType) -> ir.Attribute:
    packed = Weight(f"{weight.name}.packed", pack_nibbles(weight.array))
    unpack = ir.OPS["unpack"].expand
    assert unpack
    return lambda indices: unpack(ir.take(STORED(weight=packed), indices, axis), dtype=dtype)
