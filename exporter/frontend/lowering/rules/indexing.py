"""Reading and writing at positions that tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.frontend.lowering.validation import (
    checked_from_end,
    checked_indices,
    from_end,
    where_used,
)
from exporter.ir import DType, Size, TensorType, Value

from .distances import vector_norm


def as_vector(x: Value) -> Value:
    """A scalar may be indexed along an axis that it does not have."""
    return x if x.rank else x[None]


@rule(aten.embedding)
def embedding(weight: Value, indices: Value, *_: Any) -> Value:
    return ir.take(weight, checked_indices(indices, weight.shape[0]))


@widened(aten.embedding_dense_backward)
def embedding_backward(
    grad: Value, indices: Value, rows: Size, padding_row: int, by_frequency: bool
) -> Value:
    if by_frequency:
        counts = ir.put(ir.full([rows], 0, grad.dtype), indices, ir.constant(1, grad.dtype), 0, "add")
        grad = grad / ir.take(counts, indices)[..., None]
    if padding_row != -1:
        grad = ir.select(ir.eq(indices, padding_row)[..., None], 0, grad)
    return ir.put(ir.full((rows, grad.shape[-1]), 0, grad.dtype), indices, grad, 0, "add")


@widened(aten.embedding_renorm.default)
def embedding_renorm(weight: Value, indices: Value, longest: float, p: float) -> Value:
    used = ir.full(weight.shape[:1], False, DType.BOOL)
    used = ir.put(used, checked_from_end(indices, weight.shape[0]), ir.constant(True))
    norms = vector_norm(weight, p)
    return ir.select(
        (used & (norms > longest))[:, None], weight * (longest / (norms + 1e-7))[:, None], weight
    )


@rule(aten.index_select)
def index_select(x: Value, dim: int, indices: Value, *, out: TensorType) -> Value:
    x = as_vector(x)
    return ir.reshape(ir.take(x, checked_indices(as_vector(indices), x.shape[dim]), dim), out.shape)


def leading_part(x: Value, indices: Value, dim: int) -> Value:
    """The part of x that indices reach, which may be smaller on the other axes."""
    return ir.slice_(x, [0] * x.rank, ir.replaced(indices.shape, dim % x.rank, x.shape[dim]))


@rule(aten.gather)
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool, out: TensorType) -> Value:
    x, indices = as_vector(x), as_vector(indices)
    indices = checked_indices(indices, x.shape[dim])
    return ir.reshape(ir.gather(leading_part(x, indices, dim), indices, dim), out.shape)


def scatter_into(original: Value, dim: int, indices: Value, source: Any, combine: str) -> Value:
    if 0 in indices.shape:
        return original
    x, indices = as_vector(original), as_vector(indices)
    indices = checked_indices(indices, x.shape[dim])
    if isinstance(source, Value) and source.rank:
        source = ir.slice_(source, [0] * x.rank, indices.shape)
    x, source = (x, source) if combine == "set" else (numeric(widen(x)), source)
    part = ir.scatter(
        leading_part(x, indices, dim), indices, ir.full(indices.shape, source, x.dtype), dim, combine
    )
    for axis in range(x.rank):  # Put back what the indices do not reach.
        kept = ir.slice_(
            x, ir.replaced([0] * x.rank, axis, part.shape[axis]), ir.replaced(part.shape, axis, x.shape[axis])
        )
        part = ir.concat([part, kept], axis)
    return ir.reshape(ir.convert(part, original.dtype), original.shape)


@rule(aten.scatter)
def scatter(x: Value, dim: int, indices: Value, source: Any, *, reduce: str | None = None) -> Value:
    return scatter_into(x, dim, indices, source, {None: "set", "add": "add", "multiply": "mul"}[reduce])


@rule(aten.scatter_add)
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter_into(x, dim, indices, source, "add")


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


class _Selection:
    """Advanced indexing as one index into the indexed axes, which are merged into one."""

    def __init__(self, x: Value, indices: Sequence[Value | None], checked: bool) -> None:
        spans = [index.rank if index is not None and _is_mask(index) else 1 for index in indices]
        given = [
            (sum(spans[:place]), spans[place], index)
            for place, index in enumerate(indices)
            if index is not None
        ]
        axes = [first + step for first, span, _ in given for step in range(span)]
        adjacent = axes == list(range(axes[0], axes[-1] + 1))
        self.axis = axes[0] if adjacent else 0
        others = [axis for axis in range(x.rank) if axis not in axes]
        self._order = list(range(x.rank)) if adjacent else axes + others
        moved = ir.transpose(x, self._order)
        self._moved_shape = moved.shape
        merged = ir.product(x.shape[axis] for axis in axes)
        self.merged = ir.reshape(
            moved, (*moved.shape[: self.axis], merged, *moved.shape[self.axis + len(axes) :])
        )
        places = [
            ir.nonzero(ir.convert(index, DType.BOOL)) if _is_mask(index) else ir.convert(index, DType.I64)
            for _, _, index in given
        ]
        shape = ir.broadcast_shapes(*(place.shape for place in places))
        self.index = ir.constant(0, DType.I64)
        for (first, span, index), place in zip(given, places, strict=True):
            size = ir.product(x.shape[first : first + span])
            if not _is_mask(index):
                place = checked_from_end(where_used(place, shape), size) if checked else from_end(place, size)
            self.index = self.index * size + place

    def restore(self, merged: Value) -> Value:
        return ir.transpose(ir.reshape(merged, self._moved_shape), np.argsort(self._order).tolist())


@rule(aten.index.Tensor)
def index(x: Value, indices: Sequence[Value | None], checked: bool = True) -> Value:
    selection = _Selection(x, indices, checked)
    return ir.take(selection.merged, selection.index, selection.axis)


# Decompositions use the unsafe operators for indices that they know to be in range.
rule(aten._unsafe_index.Tensor)(lambda x, indices: index(x, indices, checked=False))


def _fill_where(x: Value, mask: Value, inner: int, values: Value, accumulate: bool) -> Value:
    """Every place that the mask selects gets the same values, so their number does not matter."""
    if values.rank > inner:
        shape = ir.replaced(values.shape, values.rank - inner - 1, *[1] * (mask.rank - inner))
        values = ir.reshape(values, shape[-x.rank :] if x.rank else ())
    values = ir.convert(values, x.dtype)
    values = ir.convert(numeric(widen(x)) + numeric(widen(values)), x.dtype) if accumulate else values
    return ir.select(ir.convert(mask, DType.BOOL), values, x)


@rule(aten.index_put.default)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool, checked: bool = True
) -> Value:
    *skipped, mask = indices
    if (
        mask is not None
        and mask.dtype in (DType.BOOL, DType.U8)
        and not any(index is not None for index in skipped)
    ):
        inner = x.rank - len(skipped) - mask.rank
        if values.rank <= inner or values.shape[-inner - 1] == 1:
            return _fill_where(x, ir.reshape(mask, (*mask.shape, *[1] * inner)), inner, values, accumulate)
    selection = _Selection(numeric(widen(x)) if accumulate else x, indices, checked)
    target = selection.merged
    while values.rank > target.rank + selection.index.rank - 1:
        values = ir.squeeze(values, 0)
    combine = "add" if accumulate else "set"
    written = ir.put(target, selection.index, ir.convert(values, target.dtype), selection.axis, combine)
    return ir.convert(selection.restore(written), x.dtype)


rule(aten._unsafe_index_put)(
    lambda x, indices, values, adds: index_put(x, indices, values, adds, checked=False)
)
