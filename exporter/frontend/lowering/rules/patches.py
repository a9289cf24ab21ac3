"""An image's sliding patches as columns, and the sum of such columns back into an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.ir import Size, TensorType, Value

from .convolution import per_axis
from .pooling import batched


def _geometry(image: Value, window: Any, dilations: Any, padding: Any, strides: Any) -> tuple[Any, ...]:
    window, strides, padding, dilations = (
        tuple(per_axis(setting, image)) for setting in (window, strides, padding, dilations)
    )
    return window, strides, tuple((amount, amount) for amount in padding), dilations


@rule(aten.im2col.default)
def im2col(x: Value, *options: Any, out: TensorType) -> Value:
    x = batched(x, 2)
    return ir.reshape(ir.stack(list(ir.window_taps(x, *_geometry(x, *options))), 2), out.shape)


@widened(aten.col2im.default)
def col2im(columns: Value, size: Sequence[Size], *options: Any, out: TensorType) -> Value:
    image = batched(ir.full(out.shape, 0, columns.dtype), 2)
    window, strides, padding, dilations = geometry = _geometry(image, *options)
    counts = ir.window_counts(tuple(size), *geometry)
    x = ir.swap_axes(ir.reshape(numeric(columns), (*image.shape[:2], *window, *counts)), 3, 4)
    for axis in range(2):  # Each pair of axes, a place in the window and a window, becomes one axis.
        margin, at = padding[axis][0], axis + 2
        places = (ir.iota(window[axis]) * dilations[axis])[:, None] + ir.iota(counts[axis]) * strides[axis]
        zeros = ir.full((*x.shape[:at], size[axis] + 2 * margin, *x.shape[at + 2 :]), 0, x.dtype)
        x = ir.pad_axis(ir.put(zeros, places, x, at, "add"), at, -margin, -margin)
    return ir.reshape(x, out.shape)
