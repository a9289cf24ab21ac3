"""Converts floats to narrow integers as PyTorch does."""

from __future__ import annotations

from exporter import ir
from exporter.departures import ExactnessRule

WRAPPING_CASTS = ExactnessRule(
    "wrapping-casts",
    "ONNX and StableHLO leave open what a float outside an integer type's range becomes. PyTorch wraps it.",
    "A conversion to int32, and then one to the narrower type.",
    "a float outside the range of int8, uint8 or int16 converts to an unspecified number",
)


def goes_by_int32(source: ir.DType, result: ir.DType) -> bool:
    return source.is_float and result.is_integer and result.bits < 32 and WRAPPING_CASTS.applies()
