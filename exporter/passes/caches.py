"""Lets a step read and write a cache where it lies, with no copy of it."""

from __future__ import annotations

import functools

import numpy as np

from exporter import ir
from exporter.ir import Trait, Value

from .folding import known_value
from .patterns import Uses, either_order, substitute
from .rewrite import Replacement

_WRITE_RUN = ir.OPS["put"].variant(Trait.WRITES_RUN)


def keep_caches_in_place(graph: ir.Graph) -> ir.Graph:
    """Marks the writes of consecutive slices, and makes the heads that share a key rows of one query."""
    return substitute(graph, {"put": [_write], "attention": [_attention], "matmul": [_product]})


def _write(node: ir.Node, _: Uses) -> Replacement | None:
    x, indices, updates = node.inputs
    is_plain = node.attrs["combine"] == "set" and not node.has(Trait.FILLS_ROW)
    if not (is_plain and x.type.is_static and updates.type.is_static and updates.numel):
        return None
    fits = indices.shape[0] <= x.shape[node.attrs["axis"]]
    return (functools.partial(_WRITE_RUN, **node.attrs), node.inputs) if fits and _count_up(indices) else None


def _count_up(indices: Value) -> bool:
    if indices.shape == (1,) or indices.made_by("iota"):
        return True
    if (known := known_value(indices)) is not None:
        return bool((np.diff(known) == 1).all())
    sums = either_order(node) if (node := indices.made_by("add")) else ()
    return any(
        (spread := start.made_by("broadcast")) and spread.inputs[0].numel == 1 and _count_up(steps)
        for start, steps in sums
    )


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
    """[batch, heads, rows, columns] as [batch, groups, heads in a group * rows, columns]."""
    groups = source.shape[:-3] if source.rank == 5 else (1, ir.product(source.shape[:-2]))
    return ir.reshape(x, (*groups, x.numel // (ir.product(groups) * x.shape[-1]), x.shape[-1]))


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
