"""Rows, columns and other pieces of a batch of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from exporter import ir
from exporter.ir import DType, Size, Value


def grid(a: Value) -> tuple[Value, Value]:
    """The row numbers as a column, and the column numbers as a row."""
    return ir.iota(a.shape[-2])[:, None], ir.iota(a.shape[-1])[None, :]


def row(a: Value, index: Value) -> Value:
    return ir.take(a, index[None], -2)


def column(a: Value, index: Value) -> Value:
    return ir.take(a, index[None], -1)


def diagonal(a: Value) -> Value:
    count, width = ir.smin(*a.shape[-2:]), a.shape[-1]
    return ir.take(ir.flatten(a, a.rank - 2), ir.iota(count) * (width + 1), -1)


def identity(shape: Sequence[Size], dtype: DType) -> Value:
    return ir.full(shape, ir.eq(ir.iota(shape[-2])[:, None], ir.iota(shape[-1])), dtype)


def upper_part(a: Value) -> Value:
    rows, columns = grid(a)
    return ir.select(rows <= columns, a, 0)


def with_batch(a: Value, *others: Value) -> Value:
    """The matrices, broadcast to the batch that they share with the others."""
    return ir.broadcast(
        a, ir.broadcast_shapes(*(matrix.shape[:-2] for matrix in (a, *others))) + a.shape[-2:]
    )


def nan_where(failed: Value, result: Value) -> Value:
    """The result, with NaN throughout each matrix whose flag in `failed` is set."""
    return ir.select(ir.reshape(failed, failed.shape + (1,) * (result.rank - failed.rank)), math.nan, result)


def scale_of(a: Value) -> Value:
    """A divisor that keeps the squares of each matrix in range. It is 1 unless they are extreme."""
    largest = ir.reduce_max(ir.abs_(a), (-2, -1), keepdims=True)
    return ir.select((largest > 2.0**16) | ((largest < 2.0**-8) & (largest > 0)), largest, 1)
