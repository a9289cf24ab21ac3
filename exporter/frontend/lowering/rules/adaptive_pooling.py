"""Pooling over uneven windows (adaptive and fractional), and unpooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.frontend.lowering.validation import checked_indices
from exporter.ir import DType, Size, TensorType, Value

from .interpolation import spread_taps
from .pooling import batched, max_pool_backward


def _even_window(old: Sequence[Size], new: Sequence[Size]) -> list[Size] | None:
    window = [a // b for a, b in zip(old, new, strict=True)]
    fits = all(k * b == a for k, a, b in zip(window, old, new, strict=True))
    return window if fits and ir.is_static(window) and 0 not in window else None


def _windows(old: Size, new: Size) -> tuple[Value, Value, Value]:
    """The places [taps, new], where a short window repeats its last; which are no repeats; the lengths."""
    first, end = ir.iota(new) * old / new, ((ir.iota(new) + 1) * old + (new - 1)) / new
    longest = old // new if old // new * new == old else ir.smin(ir.ceildiv(old, new) + 1, old)
    places = first + ir.iota(longest)[:, None]
    return ir.minimum(places, end - 1), places < end, end - first


@widened(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(x: Value, size: Sequence[Size], *, out: TensorType) -> Value:
    if window := _even_window(x.shape[-len(size) :], size):
        return ir.reshape(
            ir.avg_pool(batched(x, len(size)), window, [int(extent) for extent in window]), out.shape
        )
    for axis, new in enumerate(size, x.rank - len(size)):
        places, counted, lengths = _windows(x.shape[axis], new)
        inner = (..., *[None] * (x.rank - axis - 1))
        total = ir.reduce_sum(ir.select(counted[inner], ir.take(x, places, axis), 0), axis)
        x = total / ir.convert(lengths, x.dtype)[inner]
    return x


@widened(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_average_backward(grad: Value, x: Value) -> Value:
    for axis, (old, new) in enumerate(zip(x.shape, grad.shape, strict=True)):
        if old == new:
            continue
        if old // new * new == old:
            shares = ir.unsqueeze(grad / (old // new), axis + 1)
            shares = ir.broadcast(shares, ir.replaced(grad.shape, axis, new, old // new))
            grad = ir.reshape(shares, ir.replaced(grad.shape, axis, old))
        else:
            places, counted, lengths = _windows(old, new)
            grad = spread_taps(
                grad, axis, old, places, ir.select(counted, 1 / ir.convert(lengths, x.dtype), 0)
            )
    return grad


def _max_among(x: Value, places: Sequence[Value], shape: ir.Shape) -> list[Value]:
    """`places` has [..., windows, taps] for each spatial axis. The first maximum wins, or the last NaN."""
    spatial = len(places)
    flat = ir.constant(0, DType.I64)
    for axis, (place, size) in enumerate(zip(places, x.shape[-spatial:], strict=True)):
        windows, taps = (ir.replaced((1,) * spatial, axis, count) for count in place.shape[-2:])
        flat = flat * size + ir.reshape(place, (*place.shape[:-2], *windows, *taps))
    planes = ir.flatten(x, x.rank - spatial)
    flat = ir.broadcast(ir.flatten(flat, flat.rank - spatial), (*shape, ir.product(flat.shape[-spatial:])))
    values = ir.reshape(ir.gather(planes, ir.flatten(flat, planes.rank - 1), -1), flat.shape)
    last_nan = ir.reduce_max(ir.select(ir.is_nan(values), flat, -1), -1)
    first_best = ir.squeeze(ir.gather(flat, ir.argmax(values, -1)[..., None], -1), -1)
    return [ir.reduce_max(values, -1), ir.select(last_nan < 0, first_best, last_nan)]


@widened(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max(x: Value, size: Sequence[Size], *, out: list[TensorType]) -> list[Value]:
    old, shape = x.shape[-len(size) :], out[0].shape
    window = _even_window(old, size)
    if window and ir.product(window) <= 64:
        pools = (ir.max_pool, ir.max_pool_indices)
        return [ir.reshape(pool(batched(x, len(size)), window, window), shape) for pool in pools]
    return _max_among(x, [ir.swap_axes(_windows(*pair)[0]) for pair in zip(old, size, strict=True)], shape)


@widened(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max(x: Value, window: Any, size: Any, samples: Value, *, out: list[TensorType]) -> list[Value]:
    spatial, places = len(size), []
    samples = samples if x.rank == spatial + 2 else samples[0]
    for axis, (old, new, length) in enumerate(zip(x.shape[-spatial:], size, window, strict=True)):
        shift = samples[..., 1 - axis if spatial == 2 else axis, None]  # In 2D, the width comes first.
        step = ir.constant(old - length, x.dtype) / ir.smax(new - 1, 1)
        starts = ir.convert(
            ir.floor((ir.iota(new, x.dtype) + shift) * step) - ir.floor(shift * step), DType.I64
        )
        starts = ir.select(ir.iota(new) < new - 1, starts, old - length)
        places.append(starts[..., None] + ir.iota(length))
    return _max_among(x, places, out[0].shape)


for _spatial in (2, 3):
    for _kind in ("adaptive", "fractional"):
        widened(getattr(aten, f"{_kind}_max_pool{_spatial}d_backward").default)(max_pool_backward(_spatial))


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Value, places: Value, size: Sequence[Size], *_: Any, out: TensorType) -> Value:
    parts = (ir.full(out.shape, 0, x.dtype), places, x)
    zeros, places, x = (ir.flatten(part, x.rank - len(size)) for part in parts)
    return ir.reshape(ir.scatter(zeros, checked_indices(places, zeros.shape[-1]), x, -1), out.shape)
