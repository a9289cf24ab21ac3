"""IREE computes a power as exp(y * log(x)), which is right only for some operands."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir
from exporter.ir import Value
from exporter.passes.fallbacks import arithmetic
from exporter.passes.folding import splat_of

from .native import NativeOp

# The dialect's own power.
PLAIN_POWER = NativeOp("plain_power", elementwise=True)


def power(x: Value, y: Value, number_of: Callable[[Value], float | None] = splat_of) -> Value:
    """As C's pow, with its special cases written out. `number_of` finds the number that fills a value."""
    if (base := number_of(x)) is not None and 0 < base < math.inf and base != 1:
        return PLAIN_POWER(x, y, result=x.type)
    size = ir.abs_(x)
    value = PLAIN_POWER(size, y, result=x.type)
    if (exponent := number_of(y)) is not None and math.isfinite(exponent) and exponent != 0:
        if exponent % 1:
            return ir.select((x < 0) & (x > -math.inf), math.nan, value)
        return ir.select(ir.sign_bit(x), -value, value) if exponent % 2 else value
    return arithmetic.power(x, y, lambda *_: value)
