"""Distances between all pairs of rows, and their gradients."""

from __future__ import annotations

import math
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import DType, Size, Value

from .arithmetic import sign


def vector_norm(gaps: Value, p: float) -> Value:
    sizes = ir.abs_(gaps)
    if p == math.inf:
        return ir.maximum(ir.reduce_max(sizes, -1), 0)
    if p == 2:
        return ir.sqrt(ir.reduce_sum(gaps * gaps, -1))
    if p in (0, 1):
        return ir.reduce_sum(sizes if p else ir.minimum(ir.ceil(sizes), 1), -1)
    return ir.pow_(ir.reduce_sum(ir.pow_(sizes, p), -1), 1 / p)


def _norm_backward(grad: Value, gaps: Value, p: float, norm: Value) -> Value:
    grad, norm, sizes = grad[..., None], norm[..., None], ir.abs_(gaps)
    if p == math.inf:
        return ir.select(ir.eq(sizes, norm), sign(gaps) * grad, 0)
    if p in (0, 1):
        return sign(gaps) * grad if p else ir.full_like(gaps, 0)
    slope = gaps / norm if p == 2 else sign(gaps) * ir.pow_(sizes / norm, p - 1)
    return ir.select(ir.eq(norm, 0) | ir.eq(gaps, 0), 0, slope * grad)


def _gaps(a: Value, b: Value) -> Value:
    return a[..., None, :] - b[..., None, :, :]


@widened(aten._cdist_forward.default)
def cdist(a: Value, b: Value, p: float, _: Any) -> Value:
    gaps = _gaps(a, b)
    return vector_norm(ir.select(ir.is_nan(gaps), 0, gaps) if p == math.inf else gaps, p)  # As in PyTorch.


@widened(aten._cdist_backward.default)
def cdist_backward(grad: Value, a: Value, b: Value, p: float, distances: Value) -> Value:
    if 0 in grad.shape:
        return ir.constant(0, a.dtype)
    return ir.reduce_sum(_norm_backward(grad, _gaps(a, b), p, distances), -2)


def _pairs(count: Size) -> tuple[Value, Value]:
    """Both rows of each pair above the diagonal, in order."""
    rows, total = ir.iota(count), count * (count - 1) // 2
    starts = rows * (2 * count - 1 - rows) / 2
    first = ir.cumsum(ir.put(ir.full([total], 0, DType.I64), starts[1:-1], ir.constant(1, DType.I64)), 0)
    return first, ir.iota(total) - ir.take(starts, first) + first + 1


@widened(aten._pdist_forward.default)
def pdist(x: Value, p: float) -> Value:
    first, second = _pairs(x.shape[0])
    return vector_norm(ir.take(x, first) - ir.take(x, second), p)


@widened(aten._pdist_backward.default)
def pdist_backward(grad: Value, x: Value, p: float, distances: Value) -> Value:
    if 0 in grad.shape:
        return ir.full_like(x, 0)
    first, second = _pairs(x.shape[0])
    pulls = _norm_backward(grad, ir.take(x, first) - ir.take(x, second), p, distances)
    return ir.put(ir.put(ir.full_like(x, 0), first, pulls, 0, "add"), second, -pulls, 0, "add")
