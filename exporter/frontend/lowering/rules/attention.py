"""The fused attention that scaled_dot_product_attention becomes on the CPU, and its gradient."""

from __future__ import annotations

import math
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Size, Value

from .activations import softmax_backward


def _share_heads(x: Value, heads: Size) -> Value:
    """Grouped-query attention has fewer heads of keys and values than of queries."""
    batch, own, *rest = x.shape
    if own == heads:
        return ir.broadcast(x, (batch, heads, *rest))
    return ir.reshape(ir.broadcast(x[:, :, None], (batch, own, heads // own, *rest)), (batch, heads, *rest))


def _sum_shared_heads(grad: Value, like: Value) -> Value:
    batch, own, *rest = like.shape
    if own == grad.shape[1]:
        return grad
    return ir.reduce_sum(ir.reshape(grad, (batch, own, grad.shape[1] // own, *rest)), 2)


def _operands(
    query: Value, key: Value, value: Value, dropout: float, causal: bool, mask: Any, scale: Any
) -> Any:
    if dropout:
        raise ir.Inexpressible("fused attention has no dropout on the CPU")
    bias = None if mask is None else ir.convert(mask, query.dtype)
    if causal:
        shape = (query.shape[2], key.shape[2])
        future = ir.positions(shape, 1) > ir.positions(shape, 0)
        bias = ir.select(future, -math.inf, ir.constant(0, query.dtype) if bias is None else bias)
    if scale is None:
        scale = 1 / math.sqrt(int(query.shape[3]))
    elif not isinstance(scale, (int, float)):
        raise ir.Inexpressible("the attention scale must be a fixed number")
    return _share_heads(key, query.shape[1]), _share_heads(value, query.shape[1]), bias, float(scale)


@widened(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Value, key: Value, value: Value, dropout: float, causal: bool, *, attn_mask: Any, scale: Any
) -> Any:
    key, value, bias, scale = _operands(query, key, value, dropout, causal, attn_mask, scale)
    scores = ir.attention_scores(query, key, bias, scale)
    peak = ir.reduce_max(scores, -1)
    log_total = peak + ir.log(ir.reduce_sum(ir.exp(scores - peak[..., None]), -1))
    return ir.attention(query, key, value, bias, scale), ir.select(ir.eq(peak, -math.inf), 0, log_total)


@widened(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    _: Value,
    __: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any,
    scale: Any,
) -> Any:
    keys, values, bias, scale = _operands(query, key, value, dropout, causal, attn_mask, scale)
    weights = ir.masked_softmax(ir.attention_scores(query, keys, bias, scale))
    for_scores = softmax_backward(grad @ ir.swap_axes(values), weights, -1) * scale
    for_keys, for_values = ir.swap_axes(for_scores) @ query, ir.swap_axes(weights) @ grad
    return for_scores @ keys, _sum_shared_heads(for_keys, key), _sum_shared_heads(for_values, value)
