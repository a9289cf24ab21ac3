"""The fake quantization of quantization-aware training. The mask says where the gradient passes."""

from __future__ import annotations

from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Value


@widened(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Value, scale: Any, zero: Any, low: int, high: int) -> tuple[Value, Value]:
    scale = ir.as_value(scale, ir.DType.F32)
    inverse, scale, zero = (ir.as_value(number, x.dtype) for number in (1 / scale, scale, zero))
    level = ir.round_(x * inverse) + zero
    clamped = ir.select(level > low, ir.minimum(level, high), low)
    return (clamped - zero) * scale, (level >= low) & (level <= high)


@widened(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int) -> Any:
    scale, zero, enabled = (ir.reshape(operand, ()) for operand in (scale, zero, enabled))
    result, mask = per_tensor(x, scale, zero, low, high)
    return ir.select(ir.eq(enabled, 0), x, result), mask | ir.eq(enabled, 0)


@widened(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Any:
    if zero.dtype.is_float:
        raise ir.Inexpressible("the zero points must be integers")
    zero = ir.in_range(ir.convert(zero, ir.DType.I32), low, high, "a zero point is outside the levels")
    return per_tensor(x, ir.along(scale, axis, x.rank), ir.along(zero, axis, x.rank), low, high)
