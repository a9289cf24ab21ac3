"""Puts the channels of convolutions and pools last, and keeps them there in between."""

from __future__ import annotations

import functools
from typing import TypeVar

from exporter import ir
from exporter.ir import Trait, Value

from ..rewrite import Rewritten, rewrite

# The attributes that have one entry for each axis.
_PER_AXIS = ir.OpTable(slice=("starts", "limits", "steps"), pad=("low", "high", "interior"))

Item = TypeVar("Item")


def _last(items: tuple[Item, ...]) -> tuple[Item, ...]:
    return (items[0], *items[2:], items[1])


@functools.cache
def _channels_last(op: ir.Op) -> ir.Op:
    """The operation with axis 1 moved to the end in its result, and in each operand but the bias."""

    def infer(*operands: ir.TensorType, **attrs: ir.Attribute) -> ir.TensorType:
        first = [
            ir.TensorType((operand.shape[0], operand.shape[-1], *operand.shape[1:-1]), operand.dtype)
            for operand in operands[:2]
        ]
        result = op.infer(*first, *operands[2:], **attrs)
        assert isinstance(result, ir.TensorType)
        return ir.TensorType(_last(result.shape), result.dtype)

    def expand(*operands: Value, **attrs: ir.Attribute) -> Value:
        first = [ir.move_axis(operand, -1, 1) for operand in operands[:2]]
        return ir.move_axis(op(*first, *operands[2:], **attrs), 1, -1)

    return op.variant(Trait.CHANNELS_LAST, name=f"{op.name}_channels_last", infer=infer, expand=expand)


# Made at import, so that a rule table can name them.
CHANNELS_LAST = {name: _channels_last(op) for name, op in ir.OPS.items() if Trait.WINDOWED in op.traits}


def _has_channels_first(node: ir.Node) -> bool:
    return node.has(Trait.WINDOWED) and not node.has(Trait.CHANNELS_LAST)


def to_channels_last(graph: ir.Graph) -> ir.Graph:
    """Transposes remain only for weights, and where a tensor enters or leaves a stretch of such layers.

    Elementwise operations, reductions, slices, pads and joins follow their operands' layout. The transposes
    that this leaves unused, or on broadcasts, are for `optimize` to remove.
    """
    if not any(_has_channels_first(node) for node in graph.walk()):
        return graph

    def held_last(x: Value) -> Value | None:
        node = x.made_by("transpose")
        back = (0, x.rank - 1, *range(1, x.rank - 1))
        return node.inputs[0] if node and x.rank > 2 and node.attrs["permutation"] == back else None

    def last(x: Value) -> Value:
        held = held_last(x)
        return ir.move_axis(x, 1, -1) if held is None else held

    def follow(node: ir.Node) -> Rewritten:
        name, operands, attrs = node.op.name, node.inputs, dict(node.attrs)
        if _has_channels_first(node):
            return ir.move_axis(
                _channels_last(node.op)(*map(last, operands[:2]), *operands[2:], **attrs), -1, 1
            )
        follows = (
            node.op.elementwise
            or node.has(Trait.REDUCTION)
            or name in _PER_AXIS
            or node.is_a("concat", "rescale")
        )
        if not follows or all(held_last(operand) is None for operand in operands):
            return None
        order = _last(tuple(range(operands[0].rank)))
        if node.has(Trait.REDUCTION):
            kept = [axis for axis in order if axis not in attrs["axes"]]
            result = node.op(last(operands[0]), axes=tuple(sorted(map(order.index, attrs["axes"]))))
            return ir.transpose(result, [kept.index(axis) for axis in sorted(kept)])
        if name in _PER_AXIS:
            attrs = {key: _last(attrs[key]) for key in _PER_AXIS[name]}
        elif node.is_a("concat", "rescale"):
            attrs["axis"] = order.index(attrs["axis"])
        return ir.move_axis(
            node.op(*(last(operand) if operand.rank else operand for operand in operands), **attrs), -1, 1
        )

    return rewrite(graph, follow)
