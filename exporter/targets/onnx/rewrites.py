"""Other IR for nodes that have no rule. Returning None leaves a node to its own expansion."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir
from exporter.ir.ops.windows import Padding, Steps

from .layers import uncropped_sizes


def _select(condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return (condition & chosen) | (~condition & otherwise)


def _shift_right(x: ir.Value, amount: ir.Value) -> ir.Value:
    if x.dtype is ir.DType.U8:
        return ir.shift_right_logical(x, amount)
    sign = -ir.convert(x < 0, x.dtype)
    return ir.shift_right_logical(x ^ sign, amount) ^ sign


def _integer_product(x: ir.Value, axes: tuple[int, ...]) -> ir.Value:
    """ReduceProd takes integers through float64 and saturates."""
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


REWRITES = ir.OpTable[Callable[..., ir.Value | None]](
    {
        "select": _select,
        "shift_right": _shift_right,
        "reduce_prod": _integer_product,
        "conv": _conv,
        "conv_transpose": _conv_transpose,
    }
)
