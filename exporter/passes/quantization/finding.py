"""Recognises quantised weights wherever a model widens them by plain arithmetic, as torchao's tensors do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from exporter import ir
from exporter.ir import DType, Trait, Value

from .. import optimize
from ..folding import compact, splat_of
from ..rewrite import Rewritten, copy_nodes, rewrite

_NARROW = (DType.I8, DType.U8, DType.F8E4M3, DType.F8E5M2)


def is_quantized(graph: ir.Graph) -> bool:
    return any(node.is_a("quantize", "dequantize") for node in graph.walk())


def rounds_to_levels(graph: ir.Graph) -> bool:
    """torchao's tensors round their activations with a plain `round`."""
    return is_quantized(graph) and any(node.is_a("quantize", "round") for node in graph.walk())


def behind_views(value: Value) -> Value:
    while value.node and value.node.has(Trait.VIEW):
        value = value.node.inputs[0]
    return value


def argument_behind(value: Value) -> Value | None:
    """The graph's input that this value is a view of."""
    return None if (source := behind_views(value)).node else source


def find_dequantization(graph: ir.Graph, weights: Collection[str]) -> ir.Graph:
    """`weights` names the inputs that no call changes."""
    if not any(
        value.dtype in _NARROW and value.name in weights for value in graph.inputs
    ) and not is_quantized(graph):
        return graph

    def is_weight(value: Value) -> bool:
        source = argument_behind(value)
        return source is not None and source.name in weights and value.dtype in _NARROW and source.rank >= 2

    def rule(node: ir.Node) -> Rewritten:
        if node.is_a("convert") and is_weight(node.inputs[0]) and node.output.dtype.accumulator is DType.F32:
            return ir.convert(ir.dequantize(node.inputs[0], ir.constant(1, DType.F32)), node.output.dtype)
        return _RULES[node.op.name](node, *node.inputs) if node.op.name in _RULES else None

    return optimize(rewrite(optimize(rewrite(graph, rule, again=False)), _sunk, again=True))


def _unscaled(value: Value) -> ir.Node | None:
    """A `dequantize` by 1, perhaps narrowed to a half type, which holds a difference of levels exactly."""
    narrowed = value.made_by("convert") if value.dtype.is_half else None
    node = (narrowed.inputs[0] if narrowed else value).made_by("dequantize")
    return node if node and splat_of(node.inputs[1]) == 1 else None


def _unrepeated(value: Value) -> Value:
    return node.inputs[0] if (node := value.made_by("broadcast")) else value


def _parameter(value: Value) -> Value:
    small = _unrepeated(value)
    return ir.reshape(small, (1,) * (value.rank - small.rank) + small.shape)


def _subtraction(node: ir.Node, left: Value, right: Value) -> Rewritten:
    levels, offset = _unscaled(left), _unrepeated(right)
    zero = _unscaled(offset) or offset.made_by("convert")
    if not (levels and zero) or len(levels.inputs) > 2 or len(zero.inputs) > 2 or offset.numel == left.numel:
        return None
    x, point = levels.inputs[0], zero.inputs[0]
    if point.dtype is not x.dtype or not x.dtype.is_integer:
        return None
    point = ir.reshape(point, (1,) * (x.rank - point.rank) + point.shape)
    return ir.convert(ir.dequantize(x, ir.full(point.shape, 1, DType.F32), point), left.dtype)


def _product(node: ir.Node, *operands: Value) -> Rewritten:
    for value, factor in (operands, operands[::-1]):
        if (levels := _unscaled(value)) and _unrepeated(factor).numel != value.numel and value.type.is_static:
            x, _, *zero = levels.inputs
            scale = ir.convert(_parameter(factor), DType.F32)
            if all(ir.broadcast_shapes(point.shape, scale.shape) == scale.shape for point in zero):
                return ir.convert(ir.dequantize(x, scale, *zero), value.dtype)
    return None


def _requantization(node: ir.Node, x: Value, scale: Value, zero: Value) -> Rewritten:
    """Quantising what has just been dequantised in the same way gives the levels back."""
    levels = x.made_by("dequantize")
    if not levels or levels.inputs[1:] != (scale, zero) or not (splat_of(scale) or 0) > 0:
        return None
    source = levels.inputs[0].made_by("quantize")
    ends = (source.attrs["low"], source.attrs["high"]) if source else (zero.dtype.lowest, zero.dtype.highest)
    return levels.inputs[0] if node.attrs["low"] <= ends[0] and ends[1] <= node.attrs["high"] else None


_RULES = ir.OpTable[Callable[..., Rewritten]](sub=_subtraction, mul=_product, quantize=_requantization)


def _sunk(node: ir.Node) -> Rewritten:
    """Moves a view or a lookup of dequantised weights onto their levels, where a product finds them."""
    if not node.is_a("reshape", "transpose", "take") or not node.inputs[0].type.is_static:
        return None
    narrowed = node.inputs[0].made_by("convert")
    levels = (narrowed.inputs[0] if narrowed else node.inputs[0]).made_by("dequantize")
    if levels is None or argument_behind(levels.inputs[0]) is None:
        return None
    x, *parameters = levels.inputs
    if parameters[0].numel == 1:
        moved = [ir.reshape(parameter, ()) for parameter in parameters]
    elif node.is_a("transpose"):
        moved = [node.op(parameter, **node.attrs) for parameter in parameters]
    elif node.is_a("take"):
        axis, indices = node.attrs["axis"], node.inputs[1]
        if parameters[0].shape[axis] != x.shape[axis]:
            return None
        moved = [ir.take(parameter, indices, axis) for parameter in parameters]
    elif (shape := _merged_blocks(x.shape, parameters[0].shape, node.output.shape)) is not None:
        moved = [ir.reshape(parameter, shape) for parameter in parameters]
    else:
        return None
    return ir.convert(ir.dequantize(node.op(x, *node.inputs[1:], **node.attrs), *moved), node.output.dtype)


def _merged_blocks(levels: ir.Shape, scale: ir.Shape, result: ir.Shape) -> ir.Shape | None:
    """The scale's shape if the reshape merges [blocks, block] into one axis."""
    for axis in range(len(levels) - 1):
        merged = (*levels[:axis], levels[axis] * levels[axis + 1], *levels[axis + 2 :])
        if merged == result and scale[axis + 1] == 1:
            return (*scale[: axis + 1], *scale[axis + 2 :])
    return None


def vanishing_zero_points(graph: ir.Graph, arrays: Mapping[str, np.ndarray]) -> set[str]:
    """The weights that serve as zero points, and are all zeros."""
    points = (node.inputs[2] for node in graph.nodes if node.is_a("dequantize") and len(node.inputs) > 2)
    sources = (argument_behind(_before_lookup(point)) for point in points)
    return {
        source.name
        for source in sources
        if source is not None and source.name in arrays and not arrays[source.name].any()
    }


def _before_lookup(value: Value) -> Value:
    while value.node and (value.node.is_a("take", "convert", "in_range") or value.node.has(Trait.VIEW)):
        value = value.node.inputs[0]
    return value


def inline_weights(graph: ir.Graph, arrays: Mapping[str, np.ndarray]) -> ir.Graph:
    """Makes constants of these inputs, which stay in the signature, and drops the zero points that are 0."""

    result = ir.Graph(graph.scope)
    with ir.building(result):
        new = {value: result.add_input(value.type, value.name) for value in graph.inputs}
        new |= {
            value: compact(np.asarray(arrays[value.name])) for value in graph.inputs if value.name in arrays
        }
        result.outputs = copy_nodes(graph, new)

    def without_zero(node: ir.Node) -> Rewritten:
        is_idle = (
            node.is_a("dequantize") and len(node.inputs) > 2 and splat_of(_before_lookup(node.inputs[2])) == 0
        )
        return ir.dequantize(*node.inputs[:2]) if is_idle and not node.inputs[0].made_by("quantize") else None

    return optimize(rewrite(result, without_zero))
