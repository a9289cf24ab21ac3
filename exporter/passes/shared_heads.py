"""Lets attention read a cache of grouped keys and values as it is, without a copy for each query head.

The heads that share a key become further rows of the query.
"""

from __future__ import annotations

from exporter import ir
from exporter.ir import Value

from .patterns import Uses, substitute
from .rewrite import Replacement


def group_queries(graph: ir.Graph) -> ir.Graph:
    return substitute(graph, {"attention": [_attention], "matmul": [_product]})


def _unrepeated(value: Value) -> Value | None:
    """The [batch, groups, 1, length, features] that is repeated to give these heads, or None."""
    merged = value.made_by("reshape")
    repeated = (merged.inputs[0] if merged else value).made_by("broadcast")
    if repeated is None or not value.type.is_static or value.rank < 3:
        return None
    source, shape = repeated.inputs[0], repeated.output.shape
    if len(shape) < 3 or source.rank != len(shape) or shape[-2:] != value.shape[-2:]:
        return None
    is_last_repeated = source.shape == ir.replaced(shape, len(shape) - 3, 1) != shape
    return source if is_last_repeated else None


def _by_group(x: Value, source: Value) -> Value:
    """[..., heads, rows, columns] as [1, groups, heads in a group * rows, columns]."""
    groups = ir.product(source.shape[:-2])
    return ir.reshape(x, (1, groups, x.numel // (groups * x.shape[-1]), x.shape[-1]))


def _attention(node: ir.Node, _: Uses) -> Replacement | None:
    query, key, value, *bias = node.inputs
    keys, values = _unrepeated(key), _unrepeated(value)
    if keys is None or values is None or keys.shape[:-1] != values.shape[:-1]:
        return None
    if not query.type.is_static or not query.numel or not keys.numel or not values.numel:
        return None

    def build(query: Value, keys: Value, values: Value, *bias: Value) -> Value:
        scores = (*query.shape[:-1], keys.shape[-2])
        offsets = _by_group(ir.broadcast(bias[0], scores), keys) if bias else None
        grouped = [_by_group(operand, keys) for operand in (query, keys, values)]
        result = ir.attention(grouped[0], grouped[1], grouped[2], offsets, node.attrs["scale"])
        return ir.reshape(result, node.output.shape)

    return build, (query, keys, values, *bias)


def _product(node: ir.Node, _: Uses) -> Replacement | None:
    left, right = node.inputs
    swap = right.made_by("transpose")
    is_swapped = swap is not None and tuple(swap.attrs["permutation"]) == (
        *range(right.rank - 2), right.rank - 1, right.rank - 2,
    )  # fmt: skip
    source = _unrepeated(swap.inputs[0] if swap and is_swapped else right)
    if source is None or not left.type.is_static or not left.numel or not source.numel:
        return None

    def build(left: Value, source: Value) -> Value:
        shared = _by_group(source, source)
        product = _by_group(left, source) @ (ir.swap_axes(shared) if is_swapped else shared)
        return ir.reshape(product, node.output.shape)

    return build, (left, source)
