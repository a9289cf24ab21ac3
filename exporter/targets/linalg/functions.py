"""The math dialect does not say how exact it is. These forms ask of it only what IREE does well."""

from __future__ import annotations

import math

from exporter import ir
from exporter.ir import DType, Value
from exporter.passes.fallbacks.angles import TURNS_PER_RADIAN
from exporter.targets.mlir import NativeOp

# math.sin on [0, pi / 2].
SMALL_SINE = NativeOp("small_sine", elementwise=True)

# The exponent field of a float32 whose last bit is 2^-24.
_FIRST_EXPONENT = 126


def _word(shift: int) -> int:
    word = int(TURNS_PER_RADIAN * 2**168) >> shift & 2**64 - 1
    return word - 2**64 * (word >= 2**63)


def _turns(x: Value) -> Value:
    """The fraction of x / (2 pi) in 64 bits, for a float32 of 0.5 or more. Whole turns wrap away."""
    bits = ir.convert(ir.bitcast(x, DType.I32), DType.I64)
    digits = bits & 0x7FFFFF | 0x800000
    skipped = ir.clamp(ir.shift_right(bits, 23) - _FIRST_EXPONENT, 0, 128)
    high, middle, low = (ir.constant(_word(shift), DType.I64) for shift in (128, 64, 0))
    first = ir.select(skipped < 64, high, ir.select(skipped < 128, middle, low))
    second, by = ir.select(skipped < 64, middle, low), skipped & 63
    return digits * (
        ir.shift_left(first, by) | ir.shift_right_logical(ir.shift_right_logical(second, 1), 63 - by)
    )


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """sin(x + quarter_turns * pi / 2) in float32, for 0 or 1 quarter turns."""
    size = ir.abs_(x)
    turns = _turns(size) + quarter_turns * 2**62
    angle = ir.abs_(ir.convert(turns * 2, x.dtype)) * (math.pi / 2**64)
    small = size < 0.5
    value = SMALL_SINE(ir.select(small, math.pi / 2 - size if quarter_turns else size, angle), result=x.type)
    negative = (turns < 0) & ~small
    if not quarter_turns:
        negative ^= ir.bitcast(x, DType.I32) < 0
    return ir.select(size < math.inf, ir.select(negative, -value, value), math.nan)


def widen_bfloat16(x: Value) -> Value:
    """Widens by shifting bits, which no compiler cancels against the rounding before it."""
    return ir.bitcast(ir.shift_left(ir.convert(ir.bitcast(x, DType.I16), DType.I32), 16), DType.F32)
