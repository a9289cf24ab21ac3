"""Operators that rearrange or select elements by fixed positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, prims, rule
from exporter.ir import DType, Size, TensorType, Value

_WORDS = {8: DType.U8, 16: DType.I16, 32: DType.I32, 64: DType.I64}


@rule(
    aten.view.default, aten.view_copy.default, aten._unsafe_view, aten._reshape_alias, aten._reshape_copy,
    aten.unsqueeze, aten.unsqueeze_copy,
    prims.reshape, prims.squeeze, prims.collapse, prims.collapse_view, prims.split_dim,
)  # fmt: skip
def reshape(x: Value, *_: Any, out: TensorType) -> Value:
    return ir.reshape(x, out.shape)


@rule(aten.view.dtype, aten.view_copy.dtype)
def view_as_dtype(x: Value, dtype: DType) -> Value:
    if x.dtype is DType.BOOL and dtype.bits == 8:
        return ir.convert(x, dtype)
    if DType.BOOL in (x.dtype, dtype):
        raise ir.Inexpressible(f"{x.dtype.value} cannot be reinterpreted as {dtype.value}")
    if x.dtype.bits == dtype.bits:
        return ir.bitcast(x, dtype)
    # The low bits come first.
    narrow, wide = sorted((x.dtype.bits, dtype.bits))
    words, shifts = ir.bitcast(x, _WORDS[x.dtype.bits]), ir.iota(wide // narrow, _WORDS[wide]) * narrow
    if dtype.bits == narrow:
        words = ir.flatten(ir.convert(ir.shift_right(words[..., None], shifts), _WORDS[narrow]), x.rank - 1)
    else:
        parts = ir.convert(ir.reshape(words, (*x.shape[:-1], -1, wide // narrow)), _WORDS[wide]) & (
            2**narrow - 1
        )
        words = ir.reduce_sum(ir.shift_left(parts, shifts), -1)
    return ir.bitcast(words, dtype)


@rule(aten.expand, aten.expand_copy)
def expand(x: Value, _: Any, *, implicit: bool, out: TensorType) -> Value:
    return ir.broadcast(x, out.shape)


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(x: Value, shape: Sequence[Size], dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return ir.broadcast(ir.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


rule(aten.permute, aten.permute_copy, prims.transpose)(ir.transpose)


@rule(aten.t, aten.t_copy, aten.transpose.int, aten.transpose_copy)
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    return ir.swap_axes(x, first, second) if x.rank else x


@rule(aten.flip, prims.rev)
def flip(x: Value, dims: Sequence[int]) -> Value:
    return ir.reverse(x, dims) if x.rank else x


def _start(x: Value, dim: int, start: Size | None) -> Size:
    return ir.clamp_slice(x.shape[dim], start, None)[0]


@rule(aten.slice.Tensor, aten.slice_copy)
def slice_(x: Value, dim: int, start: Size | None, _: Any, step: int, *, out: TensorType) -> Value:
    first, count = _start(x, dim, start), out.shape[dim]
    return ir.slice_axis(x, dim, first, first + ir.smax((count - 1) * step + 1, 0), int(step))


@rule(aten.select.int, aten.select_copy)
def select(x: Value, dim: int, index: Size) -> Value:
    first = index + x.shape[dim] if index < 0 else index
    return ir.squeeze(ir.slice_axis(x, dim, first, first + 1), dim)


@rule(
    aten.split.Tensor, aten.split_copy, aten.unsafe_split, aten.split_with_sizes, aten.split_with_sizes_copy,
    aten.unsafe_split_with_sizes,
)  # fmt: skip
def split(x: Value, _: Any, dim: int, *, out: list[TensorType]) -> list[Value]:
    parts: list[Value] = []
    start: Size = 0
    for part in out:
        parts.append(ir.slice_axis(x, dim, start, start := start + part.shape[dim]))
    return parts


@rule(aten.unbind.int, aten.unbind_copy)
def unbind(x: Value, dim: int) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@rule(aten.cat, prims.cat)
def cat(parts: Sequence[Value], dim: int, *, out: TensorType) -> Value:
    # A vector of length 0 is allowed beside tensors of any rank.
    return ir.concat([ir.convert(part, out.dtype) for part in parts if part.shape != (0,)], dim)


@rule(aten.stack)
def stack(parts: Sequence[Value], dim: int, *, out: TensorType) -> Value:
    return ir.stack([ir.convert(part, out.dtype) for part in parts], dim)


@rule(aten.repeat)
def repeat(x: Value, counts: Sequence[Size], *, out: TensorType) -> Value:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = [extent for count, size in pairs for extent in ((size,) if count == 1 else (1, size))]
    grown = [extent for count, size in pairs for extent in ((size,) if count == 1 else (count, size))]
    return ir.reshape(ir.broadcast(ir.reshape(x, spaced), grown), out.shape)


@rule(aten.constant_pad_nd)
def constant_pad(x: Value, amounts: Sequence[Size], fill: Any) -> Value:
    untouched = [0] * (x.rank - len(amounts) // 2)
    return ir.pad(x, [*untouched, *amounts[-2::-2]], [*untouched, *amounts[::-2]], fill)


@rule(aten.slice_backward)
def slice_backward(grad: Value, shape: Sequence[Size], dim: int, start: Size, _: Any, step: int) -> Value:
    first = ir.clamp_slice(shape[dim], start, None)[0]
    span = ir.smax((grad.shape[dim] - 1) * step + 1, 0)
    return ir.pad_axis(grad, dim, first, shape[dim] - first - span, interior=int(step) - 1)


@rule(aten.select_backward)
def select_backward(grad: Value, shape: Sequence[Size], dim: int, index: Size) -> Value:
    return slice_backward(ir.unsqueeze(grad, dim), shape, dim, index, None, 1)


@rule(aten.slice_scatter)
def slice_scatter(x: Value, source: Value, dim: int, start: Size | None, _: Any, step: int) -> Value:
    first, source = _start(x, dim, start), ir.convert(source, x.dtype)
    if step == 1:
        after = ir.slice_axis(x, dim, first + source.shape[dim], x.shape[dim])
        return ir.concat([ir.slice_axis(x, dim, 0, first), source, after], dim)
    written = ir.along(ir.full([source.shape[dim]], True, DType.BOOL), dim, x.rank)
    written, source = (slice_backward(part, x.shape, dim, first, None, step) for part in (written, source))
    return ir.select(written, source, x)


@rule(aten.select_scatter)
def select_scatter(x: Value, source: Value, dim: int, index: Size) -> Value:
    if not -x.shape[dim] <= index < x.shape[dim]:  # Tracing does not check this, and so leaves no guard.
        raise ir.Inexpressible(f"the index {index} is out of range")
    return slice_scatter(x, ir.unsqueeze(source, dim), dim, index, None, 1)


def _diagonal_offsets(x: Value) -> Value:
    return ir.positions(x.shape[-2:], 1) - ir.positions(x.shape[-2:], 0)


@rule(aten.tril)
def tril(x: Value, diagonal: Size) -> Value:
    return ir.select(_diagonal_offsets(x) <= diagonal, x, 0)


@rule(aten.triu)
def triu(x: Value, diagonal: Size) -> Value:
    return ir.select(_diagonal_offsets(x) >= diagonal, x, 0)
