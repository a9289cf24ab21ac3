"""Quantised levels: the operators of PT2E, and the fake quantisation of quantisation-aware training."""

from __future__ import annotations

from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.ir import DType, TensorType, Value
from exporter.passes.folding import splat_of


def _decomposed(*names: str) -> list[str]:
    return [f"quantized_decomposed::{name}" for name in names]


def _parameters(scale: Any, zero: Any, shape: ir.Shape, levels: DType) -> tuple[Value, Value | None]:
    """In that shape. A zero point of 0 is left out."""
    scale = ir.as_value(scale, DType.F32)
    scale = ir.reshape(scale, shape if scale.numel != 1 else ())
    if zero is None or (not isinstance(zero, Value) and zero == 0):
        return scale, None
    if isinstance(zero, Value) and zero.dtype.is_float:
        ir.require(ir.eq(zero, ir.round_(zero)), "a zero point is not a whole number")
    if not (isinstance(zero, Value) and zero.dtype is DType.I64):
        zero = ir.as_value(zero, DType.I32)
    if levels.bits < 32:
        zero = ir.in_range(
            zero, int(levels.lowest), int(levels.highest), "a zero point is outside the levels"
        )
    return scale, ir.reshape(ir.convert(zero, levels), shape if zero.numel != 1 else ())


def _quantize(x: Value, scale: Any, zero: Any, shape: ir.Shape, low: Any, high: Any, levels: DType) -> Value:
    if not levels.is_integer:  # float8, which the conversion rounds.
        scaled = ir.convert(x, DType.F32) * (1 / _parameters(scale, None, shape, levels)[0])
        return ir.convert(ir.clamp(scaled, low, high), levels)
    low, high = (splat_of(end) if isinstance(end, Value) else end for end in (low, high))
    if low is None or high is None:
        raise ir.Inexpressible("the lowest and the highest level must be constants")
    scale, zero = _parameters(scale, zero, shape, levels)
    return ir.quantize(x, scale, ir.constant(0, levels) if zero is None else zero, low, high)


def _dequantize(x: Value, scale: Any, zero: Any, shape: ir.Shape, out: TensorType) -> Value:
    return ir.convert(ir.dequantize(x, *_parameters(scale, zero, shape, x.dtype)), out.dtype)


def _by_channel(x: Value, axis: int) -> ir.Shape:
    return ir.replaced((1,) * x.rank, axis % x.rank, x.shape[axis])


def _by_group(x: Value, size: int) -> ir.Shape:
    return (*x.shape[:-1], max(x.shape[-1] // size, 1))


_PER_TENSOR = ("per_tensor", "per_tensor.tensor", "per_tensor.tensor2")


@rule(*_decomposed(*(f"quantize_{name}" for name in _PER_TENSOR)))
def quantize_per_tensor(x: Value, scale: Any, zero: Any, low: Any, high: Any, levels: DType) -> Value:
    return _quantize(x, scale, zero, (), low, high, levels)


@rule(*_decomposed(*(f"dequantize_{name}" for name in _PER_TENSOR)))
def dequantize_per_tensor(x: Value, scale: Any, zero: Any, *_: Any, out: TensorType, **__: Any) -> Value:
    return _dequantize(x, scale, zero, (), out)


@rule(*_decomposed("quantize_per_channel"))
def quantize_per_channel(
    x: Value, scale: Any, zero: Any, axis: int, low: int, high: int, levels: DType
) -> Value:
    return _quantize(x, scale, zero, _by_channel(x, axis), low, high, levels)


@rule(*_decomposed("dequantize_per_channel"))
def dequantize_per_channel(
    x: Value, scale: Any, zero: Any, axis: int, *_: Any, out: TensorType, **__: Any
) -> Value:
    return _dequantize(x, scale, zero, _by_channel(x, axis), out)


@rule(*_decomposed("quantize_per_token"))
def quantize_per_token(x: Value, scale: Any, zero: Any, low: int, high: int, levels: DType) -> Value:
    return _quantize(x, scale, zero, (*x.shape[:-1], 1), low, high, levels)


@rule(*_decomposed("dequantize_per_token"))
def dequantize_per_token(x: Value, scale: Any, zero: Any, *_: Any, out: TensorType, **__: Any) -> Value:
    return _dequantize(x, scale, zero, (*x.shape[:-1], 1), out)


@rule(*_decomposed("quantize_per_channel_group"))
def quantize_per_group(
    x: Value, scale: Any, zero: Any, low: int, high: int, levels: DType, size: int
) -> Value:
    return _quantize(x, scale, zero, _by_group(x, size), low, high, levels)


@rule(*_decomposed("dequantize_per_channel_group"))
def dequantize_per_group(x: Value, scale: Any, zero: Any, *rest: Any, out: TensorType, **__: Any) -> Value:
    return _dequantize(x, scale, zero, _by_group(x, rest[3]), out)


@rule(*_decomposed("choose_qparams.tensor"))
def choose_parameters(x: Value, low: int, high: int, least: float, _: DType, *, out: list[TensorType]) -> Any:
    x = ir.convert(x, DType.F32)
    smallest, largest = ir.minimum(ir.reduce_min(x), 0), ir.maximum(ir.reduce_max(x), 0)
    scale = ir.maximum((largest - smallest) / (high - low), least)
    zero = ir.clamp(low - ir.round_(smallest / scale), low, high)
    return [
        ir.reshape(ir.convert(value, type.dtype), type.shape)
        for value, type in zip((scale, zero), out, strict=True)
    ]


def fake_quantize(x: Value, scale: Any, zero: Any, low: int, high: int) -> tuple[Value, Value]:
    """The second result says where the gradient passes."""
    scale = ir.as_value(scale, DType.F32)
    inverse, step, offset = (ir.as_value(number, x.dtype) for number in (1 / scale, scale, zero))
    level = ir.round_(x * inverse) + offset
    passes = (level >= low) & (level <= high)
    levels = next((each for each in (DType.U8, DType.I8) if each.lowest <= low <= high <= each.highest), None)
    is_among_levels = isinstance(zero, Value) or low <= zero <= high
    if levels is None or x.dtype is not DType.F32 or not is_among_levels:
        return (ir.select(level > low, ir.minimum(level, high), low) - offset) * step, passes
    point = ir.as_value(zero, levels)
    return ir.dequantize(ir.quantize(x, scale, point, low, high), scale, point), passes


widened(aten.fake_quantize_per_tensor_affine_cachemask.default)(fake_quantize)


def _checked_zero(zero: Value, low: int, high: int) -> Value:
    if zero.dtype.is_float:
        raise ir.Inexpressible("the zero points must be integers")
    return ir.in_range(ir.convert(zero, DType.I32), low, high, "a zero point is outside the levels")


@widened(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int) -> Any:
    scale, zero, enabled = (ir.reshape(operand, ()) for operand in (scale, zero, enabled))
    result, mask = fake_quantize(x, scale, _checked_zero(zero, low, high), low, high)
    return ir.select(ir.eq(enabled, 0), x, result), mask | ir.eq(enabled, 0)


@widened(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Any:
    shape = _by_channel(x, axis)
    return fake_quantize(
        x, ir.reshape(scale, shape), ir.reshape(_checked_zero(zero, low, high), shape), low, high
    )
