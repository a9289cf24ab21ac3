"""Turns a matmul into a `dot_general` that absorbs the transposes, reshapes and conversions before it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from exporter import ir
from exporter.targets.mlir import NativeOp

DOT_GENERAL = NativeOp("dot_general")


class _View(NamedTuple):
    """A value, and for each axis of the matmul's operand the axes of that value that were merged into it."""

    value: ir.Value
    groups: tuple[tuple[int, ...], ...]

    def sizes(self, axes: tuple[int, ...]) -> ir.Shape:
        return tuple(self.value.shape[axis] for axis in axes)


def _merged_axes(source: ir.Shape, result: ir.Shape) -> list[tuple[int, ...]] | None:
    """For each axis of a reshape's result the run of axes that it merges, if that is all the reshape does."""
    runs, end = [], 0
    for index, size in enumerate(result):
        start, end = end, end + 1
        while end < len(source) and (ir.product(source[start:end]) != size or index == len(result) - 1):
            end += 1
        if end > len(source) or ir.product(source[start:end]) != size:
            return None
        runs.append(tuple(range(start, end)))
    return runs if end == len(source) else None


def _views(operand: ir.Value, free: int) -> Iterator[_View]:
    """Ever earlier forms of an operand. Its free axes stay in order, as they are the result's."""
    value = operand
    groups: tuple[tuple[int, ...], ...] = tuple((axis,) for axis in range(operand.rank))
    while True:
        if list(groups[free]) == sorted(groups[free]):
            yield _View(value, groups)
        if (node := value.node) is None or not node.is_a("transpose", "reshape", "convert"):
            return
        (source,) = node.inputs
        if node.is_a("transpose"):
            groups = tuple(tuple(node.attrs["permutation"][axis] for axis in group) for group in groups)
        elif node.is_a("reshape"):
            if (runs := _merged_axes(source.shape, value.shape)) is None:
                return
            groups = tuple(tuple(part for axis in group for part in runs[axis]) for group in groups)
        elif not (source.dtype.is_half and value.dtype is ir.DType.F32):
            return
        value = source


def _fit(left: _View, right: _View) -> bool:
    shared = zip((*left.groups[:-2], left.groups[-1]), right.groups[:-1], strict=True)
    return (
        left.value.dtype is right.value.dtype
        and len(left.groups[-1]) == 1  # XLA copies both operands to contract over several axes.
        and all(left.sizes(ours) == right.sizes(theirs) for ours, theirs in shared)
    )


def dot_general(node: ir.Node) -> ir.Value:
    lefts, rights = (
        list(_views(operand, free))[::-1] for operand, free in zip(node.inputs, (-2, -1), strict=True)
    )
    left, right = next(
        (pair for pair in itertools.product(lefts, rights) if _fit(*pair)), (lefts[-1], rights[-1])
    )
    batch = tuple(sum(view.groups[:-2], ()) for view in (left, right))
    shape = left.sizes(batch[0] + left.groups[-2]) + right.sizes(right.groups[-1])
    product = DOT_GENERAL(
        left.value,
        right.value,
        batch=batch,
        contracting=(left.groups[-1], right.groups[-2]),
        result=ir.TensorType(shape, node.output.dtype.accumulator),
    )
    return ir.reshape(ir.convert(product, node.output.dtype), node.output.shape)
