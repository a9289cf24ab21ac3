"""Adds long runs of floats in blocks, since the error of one running total grows with its length."""

from __future__ import annotations

from exporter import ir
from exporter.departures import ExactnessRule
from exporter.ir import Value

BLOCKED_SUMS = ExactnessRule(
    "blocked-sums",
    "No format states the order of a sum. PyTorch adds pairwise, or keeps a running sum in float64.",
    "A long sum, mean or `cumsum` in blocks of 64 elements, and then over the blocks.",
    "the error of a long sum, mean or `cumsum` grows with its length",
    needs={"onnx": ["Reshape", "Pad", "Slice", "Add", "Div"]},
)
BLOCK = 64
# Of an axis without an upper bound: 64^3 elements then make one term of the last sum.
_MOST_LEVELS = 3


def _blocks(x: Value, axis: int) -> Value:
    """The axis as [blocks, BLOCK], filled up with zeros."""
    count = ir.ceildiv(x.shape[axis], BLOCK)
    filled = ir.pad_axis(x, axis, 0, count * BLOCK - x.shape[axis])
    return ir.reshape(filled, ir.replaced(x.shape, axis, count, BLOCK))


def _is_long(x: Value, axis: int, longest: int) -> bool:
    return ir.sizes.bounds(x.shape[axis])[1] > longest


def blocked_sum(x: Value, axis: int, longest: int) -> Value:
    """The sum over the axis, by sums of at most `longest` terms."""
    for _ in range(_MOST_LEVELS):
        if _is_long(x, axis, longest):
            x = ir.reduce_sum(_blocks(x, axis), axis + 1)
    return ir.reduce_sum(x, axis)


def blocked_cumsum(x: Value, axis: int, longest: int, levels: int = _MOST_LEVELS) -> Value:
    if not (levels and _is_long(x, axis, longest)):
        return ir.cumsum(x, axis)
    within = ir.cumsum(_blocks(x, axis), axis + 1)
    totals = blocked_cumsum(ir.slice_axis(within, axis + 1, BLOCK - 1, BLOCK), axis, longest, levels - 1)
    count = within.shape[axis]
    before = ir.slice_axis(ir.pad_axis(totals, axis, 1, 0), axis, 0, count)
    joined = ir.reshape(within + before, ir.replaced(x.shape, axis, count * BLOCK))
    return ir.slice_axis(joined, axis, 0, x.shape[axis])
