"""Padding with a tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph import Op, Value
from ..sizes import Shape, Size
from ..traits import Trait
from ..types import TensorType
from .checks import replaced
from .shape import broadcast, concat, reverse, slice_axis


def _padded_type(x: TensorType, low: Shape, high: Shape, reflect: bool) -> TensorType:
    return TensorType(tuple(a + size + b for a, size, b in zip(low, x.shape, high, strict=True)), x.dtype)


def _expand(x: Value, low: Shape, high: Shape, reflect: bool) -> Value:
    for axis in reversed(range(x.rank)):
        size, before, after = x.shape[axis], low[axis], high[axis]
        if before == 0 and after == 0:
            continue
        if reflect:
            left, right = (
                reverse(slice_axis(x, axis, start, start + count), [axis])
                for start, count in ((1, before), (size - 1 - after, after))
            )
        else:
            left, right = (
                broadcast(slice_axis(x, axis, start, start + 1), replaced(x.shape, axis, count))
                for start, count in ((0, before), (size - 1, after))
            )
        x = concat([left, x, right], axis)
    return x


PAD_EDGES = Op(
    "pad_edges",
    _padded_type,
    expand=_expand,
    signature="x, *, low, high, reflect",
    traits={Trait.COMPOSITE, Trait.SHORTHAND, Trait.MOVES_DATA},
    doc="Extends each axis by repeating its end elements, or by mirroring about them. No amount is negative, "
    "and a mirrored one is less than the axis's size.",
)


def pad_edges(x: Value, low: Sequence[Size], high: Sequence[Size], reflect: bool) -> Value:
    return PAD_EDGES(x, low=tuple(low), high=tuple(high), reflect=reflect)
