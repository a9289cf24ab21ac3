"""Reshapes that only add or drop axes of size one."""

from __future__ import annotations

from exporter import ir


def long_axes(shape: ir.Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def kept_axes(before: ir.Shape, after: ir.Shape) -> dict[int, int] | None:
    """Where each long axis goes, or None if the reshape merges or splits any."""
    old, new = long_axes(before), long_axes(after)
    if [before[axis] for axis in old] != [after[axis] for axis in new]:
        return None
    return dict(zip(old, new, strict=True))
