"""Convolutions and pools. They are supported in the IR's layout, and emitted with their channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType, Node, Value
from exporter.ir.ops.windows import Padding, Steps
from exporter.passes.folding import constant_of, splat_of
from exporter.passes.limits.layout import CHANNELS_LAST

from .departures import INFINITE_EXTREMES
from .emitter import Emitter, Tensor
from .rules import FLOATS, RULES

_LONGEST = 8192  # Of a kernel, a stride or a padding, at level 8K.
_MOST_GROUPS_APART = 32


def _is_short(node: Node, kernel: ir.Shape) -> bool:
    attrs = node.attrs
    spans = [size * dilation for size, dilation in zip(kernel, attrs["dilations"], strict=True)]
    return (
        max(*spans, *attrs["strides"], *(amount for ends in attrs.get("padding", ()) for amount in ends))
        <= _LONGEST
    )


def _reads_only_padding(node: Node) -> bool:
    """Whether every window ends before the input starts, along some axis."""
    attrs, kernel = node.attrs, node.inputs[1].shape[2:]
    parts = zip(
        node.output.shape[2:], kernel, attrs["strides"], attrs["dilations"], attrs["padding"], strict=True
    )
    return any((count - 1) * s + (k - 1) * d < low for count, k, s, d, (low, _) in parts)


def _has_conv(node: Node) -> bool:
    x, weight = node.inputs[:2]
    is_depthwise = weight.shape[1] == 1 and x.rank <= 4
    has_groups = node.attrs["groups"] == 1 or is_depthwise
    return has_groups and _is_short(node, weight.shape[2:]) and not _reads_only_padding(node)


def _out_pad(
    sizes: ir.Shape, kernel: ir.Shape, strides: Steps, crop: Steps, size: ir.Shape, **_: ir.Attribute
) -> list[tuple[ir.Size, ir.Size]]:
    parts = zip(sizes, kernel, strides, crop, size, strict=True)
    return [(-start, out + start - (n - 1) * stride - k) for n, k, stride, start, out in parts]


def _has_conv_transpose(node: Node) -> bool:
    x, kernel, attrs = node.inputs[0], node.inputs[1].shape[2:], node.attrs
    ends = zip(kernel, _out_pad(x.shape[2:], kernel, **attrs), strict=True)
    is_plain = x.rank <= 4 and attrs["groups"] == 1 and set(attrs["dilations"]) == {1}
    return (
        is_plain
        and _is_short(node, kernel)
        and all(-k < amount <= _LONGEST for k, pair in ends for amount in pair)
    )


def _has_pool(node: Node) -> bool:
    window, attrs = node.attrs["window"], node.attrs
    # TOSA's average leaves the padding out, and no padding may be as long as its window.
    most = window if node.is_a("max_pool") else (1,) * len(window)
    padded_little = all(max(ends) < size for ends, size in zip(attrs["padding"], most, strict=True))
    return len(window) <= 2 and set(attrs["dilations"]) == {1} and padded_little and _is_short(node, window)


def _needs_channels_last(e: Emitter, node: Node, *operands: Tensor, **_: ir.Attribute) -> NoReturn:
    raise ir.IRError(f"TOSA has {node.op.name} only with the channels last; set channels_last in the limits")


# Support is decided in the IR's layout. The channels-last pass then brings in the variants below.
RULES("conv", dtypes=FLOATS, when=_has_conv)(_needs_channels_last)
RULES("conv_transpose", dtypes=FLOATS, when=_has_conv_transpose)(_needs_channels_last)
RULES("integer_conv", when=_has_conv)(_needs_channels_last)
RULES("max_pool", dtypes=FLOATS | {DType.I8}, when=_has_pool)(_needs_channels_last)
RULES("avg_pool", dtypes=FLOATS, when=_has_pool)(_needs_channels_last)


def _planar(e: Emitter, x: Tensor) -> Tensor:
    """One spatial axis becomes the second of two."""
    return e.reshape(x, (x.shape[0], 1, *x.shape[1:])) if len(x.shape) == 3 else x


def _integers(
    e: Emitter, values: Sequence[ir.Size | tuple[ir.Size, ir.Size]], filler: int | tuple[int, int] = 1
) -> mlir.Attribute:
    values = [filler, *values] if len(values) == 1 else values
    return e.builder.integers(
        [number for value in values for number in (value if isinstance(value, tuple) else [value])]
    )


def _whole_windows(e: Emitter, node: Node, x: Tensor, kernel: ir.Shape) -> tuple[Tensor, mlir.Attribute]:
    """The input and its padding, without what lies past the last window: TOSA allows nothing there."""
    attrs, sizes, padding = node.attrs, [], []
    geometry = zip(kernel, attrs["strides"], attrs["dilations"], attrs["padding"], strict=True)
    for size, count, (k, stride, dilation, (low, _)) in zip(
        x.shape[1:], node.output.shape[1:], geometry, strict=False
    ):
        read = (count - 1) * stride + (k - 1) * dilation + 1 - low
        sizes.append(min(size, read))
        padding.append((low, max(read - size, 0)))
    x = e.slice(x, (0,) * len(x.shape), (x.shape[0], *sizes, x.shape[-1]))
    return _planar(e, x), _integers(e, padding, (0, 0))


def _result(e: Emitter, node: Node, name: str, *operands: Tensor, **attributes: mlir.Attribute) -> Tensor:
    shape, dtype = node.output.shape, node.output.dtype
    if name != "max_pool2d":
        attributes["acc_type"] = e.builder.parse("f32" if dtype.is_float else "i32")
    planar = (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape
    stride = _integers(e, node.attrs["strides"])
    return e.reshape(e.op(name, planar, dtype, *operands, stride=stride, **attributes), shape)


def _bias_and_zero_points(e: Emitter, node: Node, bias: Tensor | None) -> list[Tensor]:
    points = [e.filled(zero, node.inputs[0].dtype) for zero in (node.attrs.get("zero", 0), 0)]
    return [bias or e.filled(0, node.output.dtype, node.output.shape[-1:]), *points]


@RULES(CHANNELS_LAST["conv"].name, CHANNELS_LAST["integer_conv"].name)
def _conv(
    e: Emitter, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: ir.Attribute
) -> Tensor:
    x, pad = _whole_windows(e, node, x, weight.shape[1:-1])
    name, weight = "conv3d" if len(x.shape) == 5 else "conv2d", _planar(e, weight)
    if (groups := attrs["groups"]) > 1:
        name, weight = "depthwise_conv2d", e.transpose(weight, (1, 2, 0, 3))
        weight = e.reshape(weight, (*weight.shape[:2], groups, weight.shape[2] // groups))
    if x.dtype.is_integer:  # Vela takes weights and biases only as constants that nothing rearranges.
        known = [constant_of(value) for value in node.inputs[1:]]
        if known[0] is not None and (groups > 1 or node.inputs[1].made_by("broadcast")):
            array = np.moveaxis(known[0], 0, -2) if groups > 1 else known[0]
            weight = e.constant(np.ascontiguousarray(array).reshape([int(size) for size in weight.shape]))
        if bias and known[1] is not None and node.inputs[2].made_by("broadcast"):
            bias = e.constant(np.ascontiguousarray(known[1]))
    rest = _bias_and_zero_points(e, node, bias)
    return _result(e, node, name, x, weight, *rest, pad=pad, dilation=_integers(e, attrs["dilations"]))


@RULES(CHANNELS_LAST["conv_transpose"].name)
def _conv_transpose(
    e: Emitter, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: ir.Attribute
) -> Tensor:
    out_pad = _integers(e, _out_pad(x.shape[1:-1], weight.shape[1:-1], **attrs), (0, 0))
    operands = (
        _planar(e, x),
        e.transpose(_planar(e, weight), (3, 1, 2, 0)),
        *_bias_and_zero_points(e, node, bias),
    )
    return _result(e, node, "transpose_conv2d", *operands, out_pad=out_pad)


@RULES(CHANNELS_LAST["avg_pool"].name)
def _avg_pool(e: Emitter, node: Node, x: Tensor, window: ir.Shape, **_: ir.Attribute) -> Tensor:
    (x, pad), zero = _whole_windows(e, node, x, window), e.filled(0, x.dtype)
    return _result(e, node, "avg_pool2d", x, zero, zero, kernel=_integers(e, window), pad=pad)


@RULES(CHANNELS_LAST["max_pool"].name)
def _max_pool(e: Emitter, node: Node, x: Tensor, window: ir.Shape, **_: ir.Attribute) -> Tensor:
    x, pad = _whole_windows(e, node, x, window)

    def pooled(x: Tensor) -> Tensor:
        return _result(e, node, "max_pool2d", x, kernel=_integers(e, window), pad=pad)

    result, relu = pooled(x), node.inputs[0].made_by("maximum")
    is_finite = x.dtype.is_integer or (relu and any(splat_of(operand) == 0 for operand in relu.inputs))
    if is_finite or not INFINITE_EXTREMES.applies():
        return result
    # As in a reduction, a window of minus infinity would come out finite. A second pool finds those.
    is_edge = e.elementwise("equal", DType.BOOL, x, e.like(x, -math.inf))
    others = pooled(e.elementwise("select", x.dtype, is_edge, e.like(x, 0), e.like(x, 1)))
    has_others = e.elementwise("greater", DType.BOOL, others, e.like(others, 0))
    return e.elementwise("select", x.dtype, has_others, result, e.like(result, -math.inf))


def _by_groups(conv: Callable[..., Value], operands: Sequence[Value], groups: int) -> Value | None:
    """A convolution for each group."""
    if not 1 < groups <= _MOST_GROUPS_APART:
        return None

    def part(value: Value, axis: int, group: int) -> Value:
        size = value.shape[axis] // groups
        return ir.slice_axis(value, axis, group * size, (group + 1) * size)

    x, *others = operands
    return ir.concat(
        [conv(part(x, 1, at), *(part(each, 0, at) for each in others)) for at in range(groups)], 1
    )


def other_conv(*operands: Value, groups: int, **geometry: ir.Attribute) -> Value | None:
    return (
        _by_groups(functools.partial(ir.conv, **geometry), operands, groups)
        if operands[0].dtype.is_float
        else None
    )


def other_integer_conv(*operands: Value, groups: int, **attrs: ir.Attribute) -> Value | None:
    return _by_groups(functools.partial(ir.OPS["integer_conv"], groups=1, **attrs), operands, groups)


def weight_gradient(
    x: Value, grad: Value, *, kernel: Steps, strides: Steps, dilations: Steps, **attrs: ir.Attribute
) -> Value | None:
    """A convolution over the batch, whose kernel is the gradient."""
    spans = (size * stride for size, stride in zip(grad.shape[2:], strides, strict=True))
    if attrs["groups"] > 1 or not x.dtype.is_float or max(spans) > _LONGEST:
        return None
    swapped = ir.swap_axes(x, 0, 1), ir.swap_axes(grad, 0, 1)
    wide = ir.conv(*swapped, strides=dilations, dilations=strides, padding=attrs["padding"])
    return ir.swap_axes(ir.slice_(wide, (0,) * x.rank, (*wide.shape[:2], *kernel)), 0, 1)


def padded_average(x: Value, *, padding: Padding, **geometry: ir.Attribute) -> Value | None:
    return ir.avg_pool(ir.pad_spatial(x, padding), **geometry) if any(map(any, padding)) else None
