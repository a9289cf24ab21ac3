"""Views that address storage: as_strided, diagonals and sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from exporter import ir
from exporter.artifact.manifest import Role
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.overlap import is_nested
from exporter.frontend.lowering.registry import aten, prims, rule, widened
from exporter.ir import DType, Size, TensorType, Value


@dataclass(frozen=True)
class _Layout:
    """Where the elements of a tensor lie in a flat storage."""

    shape: Sequence[Size]
    strides: Sequence[Size]
    offset: Size

    @staticmethod
    def of(node: fx.Node, site: Site) -> _Layout:
        fake, size = node.meta["val"], site.lowering.symbols.size
        return _Layout([*map(size, fake.shape)], [*map(size, fake.stride())], size(fake.storage_offset()))

    @property
    def axes(self) -> list[int]:
        """The axes that move through the storage, from the longest stride to the shortest."""
        moving = [axis for axis, size in enumerate(self.shape) if size != 1 and self.strides[axis] != 0]
        return sorted(moving, key=lambda axis: -(ir.sizes.example(self.strides[axis]) or 0))

    def span(self, axes: Sequence[int]) -> Size:
        return 1 + sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)

    @property
    def end(self) -> Size:
        return self.offset + self.span(self.axes)

    @property
    def is_dense(self) -> bool:
        axes = self.axes
        inner = [ir.product(self.shape[axis] for axis in axes[at + 1 :]) for at in range(len(axes))]
        return self.offset == 0 and inner == [self.strides[axis] for axis in axes]

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all the inner ones, so that slices and reshapes can follow it."""
        return is_nested([(self.strides[axis], self.shape[axis]) for axis in self.axes])

    def addresses(self) -> Value:
        steps = [ir.positions(self.shape, axis) * stride for axis, stride in enumerate(self.strides)]
        return sum(steps, ir.constant(self.offset, DType.I64))

    def fixed_addresses(self) -> np.ndarray:
        places = np.indices([int(size) for size in self.shape], sparse=True)
        steps = [place * int(stride) for place, stride in zip(places, self.strides, strict=True)]
        return sum(steps, np.array(int(self.offset)))

    def read(self, storage: Value) -> Value:
        if not self.is_nested:
            return ir.take(storage, self.addresses())
        x, axes = ir.slice_axis(storage, 0, self.offset, self.end), self.axes
        for at, axis in enumerate(axes):
            size, stride = self.shape[axis], self.strides[axis]
            x = ir.reshape(ir.pad_axis(x, -1, 0, size * stride - x.shape[-1]), (*x.shape[:-1], size, stride))
            x = ir.slice_axis(x, -1, 0, self.span(axes[at + 1 :]))
        x = ir.transpose(ir.squeeze(x, -1), np.argsort(axes).tolist())
        kept = [size if axis in axes else 1 for axis, size in enumerate(self.shape)]
        return ir.broadcast(ir.reshape(x, kept), self.shape)

    def _spread(self, x: Value, length: Size) -> Value:
        axes = self.axes
        x = ir.slice_(x, [0] * x.rank, [size if axis in axes else 1 for axis, size in enumerate(self.shape)])
        x = ir.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        x = ir.reshape(x, (*x.shape[: len(axes)], 1))
        for axis in reversed(axes):
            x = ir.flatten(ir.pad_axis(x, -1, 0, self.strides[axis] - x.shape[-1]), x.rank - 2)
        return ir.pad_axis(x, 0, self.offset, length - self.offset - x.shape[0])

    def write(self, storage: Value, x: Value) -> Value:
        x, length = ir.full(self.shape, x, storage.dtype), storage.shape[0]
        if not self.is_nested:
            return ir.put(storage, self.addresses(), x)
        if self.is_dense and self.end == length:
            return self._spread(x, length)
        written = self._spread(ir.full(self.shape, True, DType.BOOL), length)
        return ir.select(written, self._spread(x, length), storage)


def _base_of(node: fx.Node) -> fx.Node:
    """The earliest tensor of the same dtype that this one is a view of."""
    base, fake = node, node.meta["val"]
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if isinstance(source := node.meta["val"], torch.Tensor):
            if source.untyped_storage() is not fake.untyped_storage() or (source.dtype, source.is_neg()) != (
                fake.dtype,
                fake.is_neg(),
            ):
                break
            base = node
    return base


def _storage(x: Value, layout: _Layout, length: Size) -> Value:
    return layout.write(ir.full([length], 0, x.dtype), x)


def _refuse_moved_storage(site: Site) -> None:
    """The new value of an updated input is laid out afresh, so addresses no longer mean what they did."""
    captured = site.lowering.captured
    updated = {slot.of for slot in captured.outputs if slot.role is Role.UPDATE}
    if any(slot.name in updated and not _Layout.of(slot.node, site).is_dense for slot in captured.inputs):
        raise ir.Inexpressible(
            "the operator addresses storage, and the model updates an input that is a partial view"
        )


@rule(aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided)
def as_strided(x: Value, shape: Any, strides: Any, offset: Size | None, *, site: Site) -> Value:
    source = site.node.all_input_nodes[0]
    base = _base_of(source)
    held = _Layout.of(base, site)
    wanted = _Layout(shape, strides, _Layout.of(source, site).offset if offset is None else offset)
    if base.op != "placeholder":
        _refuse_moved_storage(site)
    if wanted == held:
        return site.values[base]
    if wanted.end > held.end or not (
        held.is_dense or np.isin(wanted.fixed_addresses(), held.fixed_addresses()).all()
    ):
        raise ir.Inexpressible("the view reads storage outside the tensors that the model is given")
    return wanted.read(_storage(site.values[base], held, held.end))


@rule(aten.as_strided_scatter.default, prims.as_strided_scatter)
def as_strided_scatter(x: Value, source: Value, shape: Any, strides: Any, offset: Any, *, site: Site) -> Any:
    if 0 in shape:
        return x
    held = _Layout.of(site.node.all_input_nodes[0], site)
    if any(stride == 0 and size != 1 for size, stride in zip(held.shape, held.strides, strict=True)):
        raise ir.Inexpressible("the operator writes to the storage of an expanded tensor")
    _refuse_moved_storage(site)
    wanted = _Layout(shape, strides, held.offset if offset is None else offset)
    return held.read(wanted.write(_storage(x, held, ir.smax(held.end, wanted.end)), source))


@rule(aten.resize.default, aten.resize_as.default)
def resize(x: Value, _: Any, *, out: TensorType, site: Site) -> Value:
    """Memory that PyTorch leaves uninitialised is zero here."""
    if out.shape == x.shape:
        return x
    if not (
        site.node.all_input_nodes[0].meta["val"].is_contiguous() and site.node.meta["val"].is_contiguous()
    ):
        raise ir.Inexpressible("the operator resizes the storage of a tensor that is not contiguous")
    return ir.reshape(ir.pad_axis(ir.flatten(x), 0, 0, out.numel - x.numel), out.shape)


def _matrix_order(rank: int, first: int, second: int) -> list[int]:
    pair = [first % rank, second % rank]
    return [*(axis for axis in range(rank) if axis not in pair), *pair]


@rule(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Value, offset: int, first: int, second: int, *, out: TensorType) -> Value:
    flat = ir.flatten(ir.transpose(x, _matrix_order(x.rank, first, second)), x.rank - 2)
    count, step = out.shape[-1], x.shape[second] + 1
    start = offset if offset >= 0 else -offset * x.shape[second]
    if isinstance(step, int) and isinstance(count, int):
        return ir.slice_axis(flat, -1, start, start + (count - 1) * step + 1, step)
    return ir.take(flat, ir.iota(count) * step + start, -1)


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    if 0 in source.shape:
        return x
    order = _matrix_order(x.rank, first, second)
    start = max(offset, 0)
    row = ir.pad_axis(ir.convert(source, x.dtype), -1, start, x.shape[second] - start - source.shape[-1])
    row = ir.transpose(ir.unsqueeze(row, -2), np.argsort(order).tolist())
    return ir.select(ir.eq(ir.positions(x.shape, second) - ir.positions(x.shape, first), offset), row, x)


@rule(aten.diag_embed.default, aten.diagonal_backward.default)
def diag_embed(source: Value, *rest: Any, out: TensorType) -> Value:
    return diagonal_scatter(ir.full(out.shape, 0, out.dtype), source, *rest[-3:])


def _window_places(count: Size, size: Size, step: Size) -> Value:
    return (ir.iota(count) * step)[:, None] + ir.iota(size)


@rule(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Value, dim: int, size: Size, step: Size, *, out: TensorType) -> Value:
    if not x.rank:
        return ir.reshape(x, out.shape)
    dim %= x.rank
    count = out.shape[dim]
    if size == step:
        windows = ir.reshape(ir.slice_axis(x, dim, 0, count * size), ir.replaced(x.shape, dim, count, size))
    else:
        windows = ir.take(x, _window_places(count, size, step), dim)
    return ir.move_axis(windows, dim + 1, -1)


@widened(aten.unfold_backward.default)
def unfold_backward(grad: Value, shape: Sequence[Size], dim: int, size: Size, step: Size) -> Value:
    if not shape:
        return ir.reduce_sum(grad)
    dim %= len(shape)
    places = _window_places(grad.shape[dim], size, step)
    return ir.put(ir.full(shape, 0, grad.dtype), places, ir.move_axis(grad, -1, dim + 1), dim, "add")
