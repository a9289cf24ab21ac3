"""Quantisation: real numbers as integer levels, and the integer arithmetic that accelerators do on those.

A scale is float32, and a zero point has the levels' dtype. Both have one shape: that of a scalar, or the
levels' rank, with each size dividing that of the levels. An element is shared by one block of the levels,
so [1, n, 1] is per channel, and [rows, columns / 32] is in blocks of 32.
"""

from __future__ import annotations

import numpy as np

from ..graph import Attribute, Op, Value
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import require, same_shape
from .indexing import take
from .matrix import MATMUL, matmul
from .shape import broadcast, constant, convert, reshape, stack
from .windows import CONV

LEVEL_DTYPES = (DType.I8, DType.U8, DType.I16, DType.I32, DType.I4, DType.U4, DType.F8E4M3, DType.F8E5M2)


def _require_parameters(x: TensorType, levels: DType, scale: TensorType, *zero: TensorType) -> None:
    require(levels in LEVEL_DTYPES and scale.dtype is DType.F32, "needs narrow levels and a float32 scale")
    require(scale.rank in (0, x.rank), "the scale must be a scalar, or have the levels' rank")
    for size, count in zip(x.shape, scale.shape, strict=False):
        require(count == 1 or count == size or size % count == 0, "the scale's sizes must divide the levels'")
    for each in zero:
        require(each.dtype is levels, "the zero point must have the levels' dtype")
        same_shape(each.shape, scale.shape)


def _in_blocks(x: Value, *parameters: Value) -> list[Value]:
    """The tensor with each blocked axis split in two, and the parameters in shapes that broadcast to that."""
    pairs = list(zip(x.shape, parameters[0].shape, strict=False))
    if all(count in (1, size) for size, count in pairs):
        return [x, *parameters]
    axes = [
        [(size, count)] if count in (1, size) else [(count, count), (size // count, 1)]
        for size, count in pairs
    ]
    sizes, counts = zip(*(part for axis in axes for part in axis), strict=True)
    return [reshape(x, sizes), *(reshape(parameter, counts) for parameter in parameters)]


def _quantize_type(x: TensorType, scale: TensorType, zero: TensorType, low: int, high: int) -> TensorType:
    _require_parameters(x, zero.dtype, scale, zero)
    require(x.dtype is DType.F32 and zero.dtype.is_integer, "takes float32 to integers")
    require(zero.dtype.lowest <= low <= high <= zero.dtype.highest, "the levels must fit their dtype")
    return TensorType(x.shape, zero.dtype)


def _expand_quantize(x: Value, scale: Value, zero: Value, low: int, high: int) -> Value:
    blocks, scale, offset = _in_blocks(x, scale, convert(zero, DType.F32))
    level = e.round_(blocks * (1 / scale)) + offset
    # float32 has no 2^31 - 1, and the next float would overflow.
    saturated = e.select(level > low, e.minimum(level, min(high, 2**31 - 128)), low)
    return reshape(convert(saturated, zero.dtype), x.shape)


def _dequantize_type(x: TensorType, scale: TensorType, *zero: TensorType) -> TensorType:
    _require_parameters(x, x.dtype, scale, *zero)
    return TensorType(x.shape, DType.F32)


def _expand_dequantize(x: Value, scale: Value, *zero: Value) -> Value:
    blocks, scale, *offset = _in_blocks(*(convert(each, DType.F32) for each in (x, scale, *zero)))
    return reshape((blocks - offset[0] if offset else blocks) * scale, x.shape)


QUANTIZE = Op(
    "quantize",
    _quantize_type,
    expand=_expand_quantize,
    signature="x, scale, zero, *, low, high",
    traits={Trait.COMPOSITE},
    doc="x times the reciprocal of the scale, rounded to the nearest integer with ties to even, plus the "
    "zero point, saturated to [low, high]. NaN gives low. A target may round a near tie the other way.",
)
DEQUANTIZE = Op(
    "dequantize",
    _dequantize_type,
    expand=_expand_dequantize,
    signature="x, scale, zero=None",
    traits={Trait.COMPOSITE},
    doc="The levels less the zero point, times the scale, in float32. The levels may also be float8.",
)


def quantize(x: Value, scale: Value, zero: Value, low: int | None = None, high: int | None = None) -> Value:
    low, high = (
        int(zero.dtype.lowest if low is None else low),
        int(zero.dtype.highest if high is None else high),
    )
    return QUANTIZE(convert(x, DType.F32), scale, broadcast(zero, scale.shape), low=low, high=high)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    return DEQUANTIZE(x, scale, *(() if zero is None else (broadcast(zero, scale.shape),)))


def _unpack_type(x: TensorType, dtype: DType) -> TensorType:
    require(x.dtype is DType.U8 and x.rank > 0 and dtype.bits == 4, "takes bytes to int4 or uint4")
    return TensorType((*x.shape[:-1], 2 * x.shape[-1]), dtype.carrier)


def _expand_unpack(x: Value, dtype: DType) -> Value:
    wide = convert(x, DType.I32)
    high = e.div(wide, 16)
    halves = stack([wide - high * 16, high], -1)
    signed = e.select(halves > 7, halves - 16, halves) if dtype is DType.I4 else halves
    return reshape(convert(signed, dtype.carrier), (*x.shape[:-1], 2 * x.shape[-1]))


UNPACK = Op(
    "unpack",
    _unpack_type,
    expand=_expand_unpack,
    signature="x, *, dtype",
    traits={Trait.COMPOSITE},
    doc="The two int4 or uint4 in each byte, the low half first, as int8 or uint8 along the last axis.",
)


def _wide(x: TensorType) -> TensorType:
    require(x.dtype is DType.I8, "takes int8")
    return TensorType(x.shape, DType.I32)


def _centred(x: Value, zero: int) -> Value:
    return convert(x, DType.I32) - zero


INTEGER_MATMUL = Op(
    "integer_matmul",
    lambda left, right, zeros: MATMUL.infer(_wide(left), _wide(right)),
    expand=lambda left, right, zeros: matmul(*map(_centred, (left, right), zeros)),
    signature="left, right, *, zeros",
    traits={Trait.COMPOSITE},
    doc="The `matmul` of two int8 tensors, each less its zero point, in int32.",
)
INTEGER_CONV = Op(
    "integer_conv",
    lambda x, weight, *bias, zero, **geometry: CONV.infer(_wide(x), _wide(weight), *bias, **geometry),
    expand=lambda x, weight, *bias, zero, **geometry: CONV(
        _centred(x, zero), _centred(weight, 0), *bias, **geometry
    ),
    signature="x, weight, bias=None, *, zero, strides, padding, dilations, groups",
    traits={Trait.COMPOSITE, Trait.WINDOWED},
    doc="The `conv` of int8 less its zero point with int8 weights, in int32.",
)


def _rescale_type(
    x: TensorType,
    multipliers: tuple[int, ...],
    shifts: tuple[int, ...],
    axis: int,
    zeros: tuple[int, int],
    dtype: DType,
) -> TensorType:
    require({x.dtype, dtype} <= {DType.I8, DType.I32}, "takes and gives int8 or int32")
    require(
        len(multipliers) == len(shifts) and len(shifts) in (1, *x.shape[axis:][:1]),
        "needs one factor a channel",
    )
    return TensorType(x.shape, dtype)


def _rescale(
    x: np.ndarray, multipliers: Attribute, shifts: Attribute, axis: int, zeros: Attribute, dtype: DType
) -> np.ndarray:
    shape = [-1 if at == axis else 1 for at in range(x.ndim)]
    factors, places = (np.array(each, np.int64).reshape(shape) for each in (multipliers, shifts))
    scaled = ((x.astype(np.int64) - zeros[0]) * factors + (1 << (places - 1))) >> places
    return np.clip(scaled + zeros[1], dtype.lowest, dtype.highest)


RESCALE = Op(
    "rescale",
    _rescale_type,
    _rescale,
    signature="x, *, multipliers, shifts, axis, zeros, dtype",
    doc="x less the first zero point, times multiplier / 2^shift with ties rounded up, plus the second zero "
    "point, saturated to the dtype. There is one factor, or one for each index of the axis.",
)
TABLE = Op(
    "table",
    lambda x, levels: TensorType(_wide(x).shape, DType.I8),
    expand=lambda x, levels: take(constant(levels, DType.I8), _centred(x, -128)),
    signature="x, *, levels",
    traits={Trait.COMPOSITE, Trait.ELEMENTWISE},
    doc="For each int8, one of 256 int8 levels. The first is that for -128.",
)
SATURATE = Op(
    "saturate",
    lambda x, low, high: TensorType(_wide(x).shape, DType.I8),
    expand=lambda x, low, high: e.minimum(e.maximum(x, low), high),
    signature="x, *, low, high",
    traits={Trait.COMPOSITE, Trait.ELEMENTWISE},
    doc="int8 levels, limited to [low, high].",
)
