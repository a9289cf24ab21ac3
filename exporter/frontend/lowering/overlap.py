"""Refuses writes to a part of a tensor whose elements share memory, such as the windows of `unfold`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from exporter import ir

from .registry import aten

# Eager's copy of the first operand keeps its strides, so one write lands in several elements.
_PARTIAL_WRITES = frozenset(
    [aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default]
)


def _example(number: int | torch.SymInt) -> int:
    return number if isinstance(number, int) else number.node.hint or 1


def is_nested(axes: Sequence[tuple[ir.Size, ir.Size]]) -> bool:
    """Whether each axis steps over all the later ones. `axes` are (stride, size), longest stride first."""
    return all(
        1 + sum((size - 1) * inner for inner, size in axes[at + 1 :]) <= stride
        for at, (stride, _) in enumerate(axes)
    )


def _overlaps(fake: torch.Tensor) -> bool:
    """Judged at the example's sizes, since comparing symbolic ones would add guards."""
    pairs = zip(map(_example, fake.stride()), map(_example, fake.shape), strict=True)
    axes = sorted(((stride, size) for stride, size in pairs if size != 1), reverse=True)
    if any(0 in axis for axis in axes):  # Eager gives an expanded tensor memory of its own first.
        return False
    return not is_nested(axes)


def refuse_overlapping_write(node: fx.Node) -> None:
    if node.target in _PARTIAL_WRITES and _overlaps(node.all_input_nodes[0].meta["val"]):
        raise ir.Inexpressible(
            "the operator writes to a view whose elements may share memory; clone the view first"
        )
