"""Pooling over fixed windows, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import TensorType, Value

from .convolution import per_axis


def batched(x: Value, spatial: int) -> Value:
    return x if x.rank == spatial + 2 else x[None]


def _geometry(
    x: Value, counts: ir.Shape, window: Any, strides: Any, padding: Any, dilations: Any = (1,)
) -> Any:
    """Ceil mode becomes more padding at the high end, found from the number of windows."""
    window, strides, padding, dilations = (
        per_axis(setting, x) for setting in (window, strides or window, padding, dilations)
    )
    parts = zip(x.shape[2:], counts, window, strides, padding, dilations, strict=True)
    pairs = [(p, ir.smax(p, (count - 1) * s + (k - 1) * d + 1 - n - p)) for n, count, k, s, p, d in parts]
    return {
        "window": tuple(window),
        "strides": tuple(strides),
        "padding": tuple(pairs),
        "dilations": tuple(dilations),
    }


def _max_pool(spatial: int) -> Callable[..., Any]:
    def lower(x: Value, window: Any, strides: Any, padding: Any, dilations: Any, _: bool, *, out: Any) -> Any:
        x, shape = batched(x, spatial), out[0].shape
        geometry = _geometry(x, shape[-spatial:], window, strides, padding, dilations)
        return [ir.reshape(pool(x, **geometry), shape) for pool in (ir.max_pool, ir.max_pool_indices)]

    return lower


def _add_at_places(grad: Value, x: Value, places: Value, spatial: int) -> Value:
    """The gradient of choosing `places` in the flattened spatial axes of x."""
    zeros, places, grad = (ir.flatten(part, x.rank - spatial) for part in (ir.full_like(x, 0), places, grad))
    return ir.reshape(ir.scatter(zeros, places, grad, -1, "add"), x.shape)


def max_pool_backward(spatial: int) -> Callable[..., Value]:
    return lambda grad, x, *rest: _add_at_places(grad, x, rest[-1], spatial)


def _divisors(x: Value, counts: ir.Shape, geometry: Any, count_padding: bool, override: int | None) -> Any:
    """The divisor of each window's sum: a number where all windows agree, or else a value."""
    if override:
        return override
    result: Any = 1
    parts = zip(x.shape[2:], geometry["window"], geometry["strides"], geometry["padding"], strict=True)
    for axis, (size, window, stride, (low, high)) in enumerate(parts):
        margin = low if count_padding else 0
        if low == high == margin:
            result = result * window
        else:
            starts = ir.positions(counts, axis) * stride - low
            covered = ir.minimum(starts + window, size + margin) - ir.maximum(starts, -margin)
            result = ir.convert(covered, x.dtype) * result
    return result


def _avg_pool(spatial: int) -> Callable[..., Value]:
    def lower(
        x: Value, window: Any, strides: Any, padding: Any, _: bool, *divisor: Any, out: TensorType
    ) -> Value:
        x, counts = batched(x, spatial), out.shape[-spatial:]
        geometry = _geometry(x, counts, window, strides, padding)
        divisors = _divisors(x, counts, geometry, *divisor)
        if not x.dtype.is_float:
            return ir.reshape(ir.reduce_windows(ir.add, x, 0, **geometry) / divisors, out.shape)
        return ir.reshape(ir.avg_pool(x, **geometry) * (math.prod(geometry["window"]) / divisors), out.shape)

    return lower


def _avg_pool_backward(spatial: int) -> Callable[..., Value]:
    def lower(
        grad: Value, original: Value, window: Any, strides: Any, padding: Any, _: bool, *divisor: Any
    ) -> Value:
        x, grad = batched(original, spatial), batched(grad, spatial)
        geometry = _geometry(x, grad.shape[2:], window, strides, padding)
        shares = grad / _divisors(x, grad.shape[2:], geometry, *divisor)
        spread = ir.conv_transpose(
            ir.reshape(shares, (x.shape[0] * x.shape[1], 1, *grad.shape[2:])),
            ir.full((1, 1, *geometry["window"]), 1, x.dtype),
            strides=geometry["strides"],
            crop=[low for low, _ in geometry["padding"]],
            dilations=geometry["dilations"],
            groups=1,
            size=x.shape[2:],
        )
        return ir.reshape(spread, original.shape)

    return lower


for _spatial in (2, 3):
    widened(getattr(aten, f"max_pool{_spatial}d_with_indices"))(_max_pool(_spatial))
    widened(getattr(aten, f"max_pool{_spatial}d_with_indices_backward"))(max_pool_backward(_spatial))
    widened(getattr(aten, f"avg_pool{_spatial}d"))(_avg_pool(_spatial))
    widened(getattr(aten, f"avg_pool{_spatial}d_backward"))(_avg_pool_backward(_spatial))
