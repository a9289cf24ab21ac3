"""`for i in mask.nonzero(): layers[i](x)`, as one branch for each place of the mask.

As a loop of the graph, every turn would branch on all values of `i`, which takes far more traces.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, fx

from .bytecode import Span
from .continuation import Turns

_KEEPING_ELEMENTS = frozenset({
    operator.getitem,
    *(
        getattr(getattr(torch.ops.aten, name), overload)
        for name in ("view", "_unsafe_view", "squeeze", "unbind", "select", "detach", "alias", "clone")
        for overload in getattr(torch.ops.aten, name).overloads()
    ),
})  # fmt: skip


class StartsAgain(BaseException):
    """The export has found a loop to unroll, so its traces so far are void."""


def mask_length(node: fx.Node) -> int | None:
    """If the node lists the places where a vector of a fixed length is not zero, that length."""
    count, *rest = node.meta["val"].shape
    if any(type(size) is not int or size != 1 for size in rest):
        return None
    while node.target in _KEEPING_ELEMENTS and isinstance(source := node.args[0], fx.Node):
        node = source
    if node.target is not torch.ops.aten.nonzero.default or not isinstance(mask := node.args[0], fx.Node):
        return None
    shape, is_whole = mask.meta["val"].shape, node.meta["val"].shape[0].node.expr == count.node.expr
    return shape[0] if len(shape) == 1 and type(shape[0]) is int and is_whole else None


def chosen_places(
    places: Tensor, length: int, turns: Turns, frame: FrameType, loop: Span
) -> Iterator[Tensor]:
    for place in range(length):
        turns.skip_to(frame, loop, place)
        if (places == place).any():
            yield torch.tensor(place).reshape(places.shape[1:])
