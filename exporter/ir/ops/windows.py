"""Convolution and pooling, over [batch, channels, *spatial] with one to three spatial axes.

`padding` holds a (low, high) pair for each spatial axis, never negative. Only whole windows count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ..graph import Attribute, Op, Operand, Value
from ..sizes import Shape, Size, product, require_equal
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import require, same_dtype
from .matrix import matmul
from .shape import (
    along,
    convert,
    full,
    iota,
    pad,
    reshape,
    reverse,
    slice_,
    slice_axis,
    stack,
    swap_axes,
    transpose,
)

Steps: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[tuple[Size, Size], ...]


def window_counts(sizes: Shape, window: Shape, strides: Steps, padding: Padding, dilations: Steps) -> Shape:
    parts = zip(sizes, window, strides, padding, dilations, strict=True)
    return tuple((n + low + high - (k - 1) * d - 1) // s + 1 for n, k, s, (low, high), d in parts)


def pad_spatial(x: Value, padding: Padding, fill: Operand = 0, interior: Steps = ()) -> Value:
    lows, highs = zip(*padding, strict=True)
    return pad(x, (0, 0, *lows), (0, 0, *highs), fill, (0, 0, *interior) if interior else ())


def window_taps(
    x: Value, window: Shape, strides: Steps, padding: Padding, dilations: Steps, fill: Operand = 0
) -> Iterator[Value]:
    """For each place in the window, in row-major order, that element of every window."""
    counts = window_counts(x.shape[2:], window, strides, padding, dilations)
    padded = pad_spatial(x, padding, fill)
    for place in itertools.product(*map(range, window)):
        starts = [index * dilation for index, dilation in zip(place, dilations, strict=True)]
        limits = [start + (n - 1) * s + 1 for start, n, s in zip(starts, counts, strides, strict=True)]
        yield slice_(padded, (0, 0, *starts), (*x.shape[:2], *limits), (1, 1, *strides))


def _with_bias(result: Value, bias: Value | None) -> Value:
    return result if bias is None else result + along(bias, 1, result.rank)


def _conv_type(
    x: TensorType,
    weight: TensorType,
    *bias: TensorType,
    strides: Steps,
    padding: Padding,
    dilations: Steps,
    groups: int,
) -> TensorType:
    same_dtype(x, weight, *bias)
    require_equal(x.shape[1], weight.shape[1] * groups)
    counts = window_counts(x.shape[2:], weight.shape[2:], strides, padding, dilations)
    return TensorType((x.shape[0], weight.shape[0], *counts), x.dtype)


def _expand_conv(
    x: Value, weight: Value, bias: Value | None = None, *, groups: int, **geometry: Attribute
) -> Value:
    columns = stack(list(window_taps(x, weight.shape[2:], **geometry)), 2)
    counts, depth = columns.shape[3:], product(weight.shape[1:])
    filters = reshape(weight, (groups, weight.shape[0] // groups, depth))
    result = matmul(filters, reshape(columns, (x.shape[0], groups, depth, product(counts))))
    return _with_bias(reshape(result, (x.shape[0], weight.shape[0], *counts)), bias)


def _conv_transpose_type(
    x: TensorType, weight: TensorType, *bias: TensorType, groups: int, size: Shape, **_: Attribute
) -> TensorType:
    same_dtype(x, weight, *bias)
    require_equal(x.shape[1], weight.shape[0])
    return TensorType((x.shape[0], weight.shape[1] * groups, *size), x.dtype)


def _expand_conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Steps,
    crop: Steps,
    dilations: Steps,
    groups: int,
    size: Shape,
) -> Value:
    channels, per_group, *kernel = weight.shape
    filters = swap_axes(reshape(weight, (groups, channels // groups, per_group, *kernel)), 1, 2)
    filters = reverse(reshape(filters, (groups * per_group, channels // groups, *kernel)), range(2, x.rank))
    parts = zip(x.shape[2:], kernel, strides, crop, dilations, size, strict=True)
    padding = tuple(((k - 1) * d - c, out + c - (n - 1) * s - 1) for n, k, s, c, d, out in parts)
    spread = pad_spatial(x, padding, interior=tuple(stride - 1 for stride in strides))
    return conv(spread, filters, bias, dilations=dilations, groups=groups)


def _conv_weight_grad_type(
    x: TensorType, grad: TensorType, *, kernel: Steps, groups: int, **_: Attribute
) -> TensorType:
    same_dtype(x, grad)
    require_equal(x.shape[0], grad.shape[0])
    return TensorType((grad.shape[1], x.shape[1] // groups, *kernel), x.dtype)


def _expand_conv_weight_grad(
    x: Value, grad: Value, *, kernel: Steps, groups: int, **geometry: Attribute
) -> Value:
    batch, inputs, outputs = x.shape[0], x.shape[1] // groups, grad.shape[1] // groups
    places = product(grad.shape[2:])

    def by_group(value: Value, rows: Size) -> Value:
        split = transpose(reshape(value, (batch, groups, rows, places)), (1, 2, 0, 3))
        return reshape(split, (groups, rows, batch * places))

    columns = by_group(stack(list(window_taps(x, kernel, **geometry)), 2), inputs * math.prod(kernel))
    return reshape(matmul(by_group(grad, outputs), swap_axes(columns)), (grad.shape[1], inputs, *kernel))


CONV = Op(
    "conv",
    _conv_type,
    expand=_expand_conv,
    signature="x, weight, bias=None, *, strides, padding, dilations, groups",
    traits={Trait.COMPOSITE, Trait.WINDOWED, Trait.ROW_WISE},
    doc="Cross-correlation with weights of [out, in / groups, *kernel], plus the bias.",
)
CONV_TRANSPOSE = Op(
    "conv_transpose",
    _conv_transpose_type,
    expand=_expand_conv_transpose,
    signature="x, weight, bias=None, *, strides, crop, dilations, groups, size",
    traits={Trait.COMPOSITE, Trait.WINDOWED, Trait.ROW_WISE},
    doc="The gradient of `conv` for its input. Weights are [in, out / groups, *kernel]. The result "
    "starts `crop` elements into the full transposed convolution, and is cut or extended with zeros"
    " to `size`.",
)
CONV_WEIGHT_GRAD = Op(
    "conv_weight_grad",
    _conv_weight_grad_type,
    expand=_expand_conv_weight_grad,
    signature="x, grad, *, kernel, strides, padding, dilations, groups",
    traits={Trait.COMPOSITE, Trait.WINDOWED},
    doc="The gradient of `conv` for its weights, from its input and the gradient of its result.",
)


def _geometry(
    x: Value, strides: Sequence[int], padding: Sequence[Sequence[Size]], dilations: Sequence[int]
) -> dict[str, Attribute]:
    spatial = x.rank - 2
    require(1 <= spatial <= 3, "windows have one to three spatial axes")
    return {
        "strides": tuple(strides) or (1,) * spatial,
        "padding": tuple(map(tuple, padding)) or ((0, 0),) * spatial,
        "dilations": tuple(dilations) or (1,) * spatial,
    }


def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] = (),
    padding: Sequence[Sequence[Size]] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
) -> Value:
    operands = (x, weight) if bias is None else (x, weight, bias)
    return CONV(*operands, groups=groups, **_geometry(x, strides, padding, dilations))


def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    crop: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    size: Sequence[Size],
) -> Value:
    operands = (x, weight) if bias is None else (x, weight, bias)
    geometry = {"strides": tuple(strides), "crop": tuple(crop), "dilations": tuple(dilations)}
    return CONV_TRANSPOSE(*operands, groups=groups, size=tuple(size), **geometry)


def conv_weight_grad(
    x: Value,
    grad: Value,
    *,
    kernel: Sequence[Size],
    strides: Sequence[int],
    padding: Sequence[Sequence[Size]],
    dilations: Sequence[int],
    groups: int,
) -> Value:
    geometry = _geometry(x, strides, padding, dilations)
    return CONV_WEIGHT_GRAD(x, grad, kernel=tuple(map(int, kernel)), groups=groups, **geometry)


def reduce_windows(
    combine: Callable[[Value, Value], Value],
    x: Value,
    fill: Operand,
    window: Steps,
    strides: Steps,
    padding: Padding,
    dilations: Steps,
) -> Value:
    """Combine the elements of each window, one axis at a time."""
    counts = window_counts(x.shape[2:], window, strides, padding, dilations)
    x = pad_spatial(x, padding, fill)
    for axis, (length, stride, dilation, count) in enumerate(
        zip(window, strides, dilations, counts, strict=True), 2
    ):
        span = (count - 1) * stride + 1
        taps = [slice_axis(x, axis, at * dilation, at * dilation + span, stride) for at in range(length)]
        x = taps[0]
        for tap in taps[1:]:
            x = combine(x, tap)
    return x


def _pool_type(x: TensorType, window: Steps, **geometry: Attribute) -> TensorType:
    return TensorType((*x.shape[:2], *window_counts(x.shape[2:], window, **geometry)), x.dtype)


def _expand_avg_pool(x: Value, **geometry: Attribute) -> Value:
    total = reduce_windows(e.add, convert(x, x.dtype.accumulator), 0, **geometry)
    return convert(total / math.prod(geometry["window"]), x.dtype)


def _expand_max_pool_indices(x: Value, **geometry: Attribute) -> Value:
    best = MAX_POOL(x, **geometry)
    places = reshape(iota(product(x.shape[2:]), DType.I32), (1, 1, *x.shape[2:]))
    index = full(best.shape, -1, DType.I32)
    taps = zip(window_taps(x, **geometry), window_taps(places, **geometry, fill=-1), strict=True)
    for tap, place in taps:
        wins = e.eq(tap, best) & (index < 0)  # Padding has the place -1, so it changes nothing.
        index = e.select(wins | e.is_nan(tap) if x.dtype.is_float else wins, place, index)
    return convert(index, DType.I64)


MAX_POOL = Op(
    "max_pool",
    _pool_type,
    expand=lambda x, **geometry: reduce_windows(e.maximum, x, x.dtype.lowest, **geometry),
    signature="x, *, window, strides, padding, dilations",
    traits={Trait.COMPOSITE, Trait.WINDOWED, Trait.ROW_WISE},
    doc="The maximum of each window. Padding never wins, and NaN always does.",
)
MAX_POOL_INDICES = Op(
    "max_pool_indices",
    lambda x, **geometry: TensorType(_pool_type(x, **geometry).shape, DType.I64),
    expand=_expand_max_pool_indices,
    signature="x, *, window, strides, padding, dilations",
    traits={Trait.COMPOSITE, Trait.WINDOWED, Trait.INT64_RESULT},
    doc="Where each window's maximum is in the flattened spatial axes: the first of equals, or the last NaN.",
)
AVG_POOL = Op(
    "avg_pool",
    _pool_type,
    expand=_expand_avg_pool,
    signature="x, *, window, strides, padding, dilations",
    traits={Trait.COMPOSITE, Trait.WINDOWED, Trait.ROW_WISE},
    doc="The mean of each window. Padding counts as zeros: the divisor is always the size of the window.",
)


def _pool(op: Op) -> Callable[..., Value]:
    def pool(
        x: Value,
        window: Sequence[Size],
        strides: Sequence[int] = (),
        padding: Sequence[Sequence[Size]] = (),
        dilations: Sequence[int] = (),
    ) -> Value:
        return op(x, window=tuple(map(int, window)), **_geometry(x, strides, padding, dilations))

    return pool


max_pool, max_pool_indices, avg_pool = _pool(MAX_POOL), _pool(MAX_POOL_INDICES), _pool(AVG_POOL)
