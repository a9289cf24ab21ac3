"""Other IR for nodes that have no rule. Returning None leaves a node to its own expansion."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir
from exporter.ir.ops.windows import Padding, Steps
from exporter.passes.rewrite import Rewritten

from .departures import HIDDEN_ROWS
from .facts import may_be_empty
from .windows import uncropped_sizes


def _select(condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value | None:
    return (condition & chosen) | (~condition & otherwise) if chosen.dtype is ir.DType.BOOL else None


def _top_k(x: ir.Value, axis: int, k: ir.Size, largest: bool) -> list[ir.Value] | None:
    """TopK takes at least one element."""
    if not may_be_empty(k):
        return None
    filled = ir.resize_axis(x, axis, ir.smax(x.shape[axis], 1))
    return [ir.slice_axis(part, axis, 0, k) for part in ir.top_k(filled, axis, ir.smax(k, 1), largest)]


def _attention(
    query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None = None, *, scale: float
) -> ir.Value:
    """In the operands' own type. A half type is scaled first, since the unscaled scores could overflow."""
    if query.dtype.is_half:
        query, scale = query * scale, 1
    scores = ir.attention_scores(query, key, bias, scale)
    weights = ir.softmax(scores, -1)
    if HIDDEN_ROWS.applies():
        is_hidden = ir.eq(ir.reduce_sum(scores, -1, keepdims=True), -math.inf) & ir.is_nan(weights[..., :1])
        weights = ir.select(is_hidden, 0, weights)
    elif bias is not None:
        weights = ir.select(ir.is_nan(weights), 0, weights)
    return ir.matmul(weights, value)


def _shift_right(x: ir.Value, amount: ir.Value) -> ir.Value:
    if x.dtype is ir.DType.U8:
        return ir.shift_right_logical(x, amount)
    sign = -ir.convert(x < 0, x.dtype)
    return ir.shift_right_logical(x ^ sign, amount) ^ sign


def _integer_product(x: ir.Value, axes: tuple[int, ...]) -> ir.Value:
    for axis in reversed(axes):
        (running,) = ir.prefix_scan(lambda a, b: [a * b], [ir.pad_axis(x, axis, 1, 0, 1)], [1], axis)
        x = ir.squeeze(ir.slice_axis(running, axis, x.shape[axis], x.shape[axis] + 1), axis)
    return x


def _conv(x: ir.Value, *weights: ir.Value, padding: Padding, **attrs: ir.Attribute) -> ir.Value | None:
    if all(map(ir.is_static, padding)):
        return None
    return ir.conv(ir.pad_spatial(x, padding), *weights, **attrs)


def _conv_transpose(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    crop: Steps,
    size: ir.Shape,
    **attrs: ir.Attribute,
) -> ir.Value | None:
    full = uncropped_sizes(x, weight, attrs["strides"], attrs["dilations"])
    padding = tuple((-start, out + start - whole) for start, out, whole in zip(crop, size, full, strict=True))
    if all(pair == (0, 0) for pair in padding):
        return None
    whole = ir.conv_transpose(x, weight, crop=(0,) * len(full), size=full, **attrs)
    result = ir.pad_spatial(whole, padding)
    return result if bias is None else result + ir.along(bias, 1, x.rank)


REWRITES = ir.OpTable[Callable[..., Rewritten]](
    {
        "select": _select,
        "top_k": _top_k,
        "sort": lambda x, axis, descending: _top_k(x, axis, x.shape[axis], descending),
        "attention": _attention,
        "shift_right": _shift_right,
        "reduce_prod": _integer_product,
        "conv": _conv,
        "conv_transpose": _conv_transpose,
    }
)
