"""A power that is right on IREE for every operand."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir
from exporter.departures import Reproducer, for_iree
from exporter.ir import Value
from exporter.passes.fallbacks import arithmetic
from exporter.passes.folding import splat_of

from .native import NativeOp

NEGATIVE_BASES = for_iree(
    "negative-bases",
    "IREE computes a power as exp(y * log(x)).",
    "The power of the magnitude, with the sign and the special cases written out.",
    "a power of a negative, zero or infinite base is wrong on IREE",
    needs={
        "stablehlo": ["stablehlo.abs", "stablehlo.compare", "stablehlo.select", "stablehlo.floor"],
        "linalg": ["math.absf", "arith.cmpf", "arith.select", "math.floor"],
    },
    reproducer=Reproducer("linalg", "lambda x, y: x**y", "tensor([-2.0, 0.0]), tensor([3.0, 0.0])"),
)
# The dialect's own power.
PLAIN_POWER = NativeOp("plain_power", elementwise=True)


def power(x: Value, y: Value, number_of: Callable[[Value], float | None] = splat_of) -> Value:
    """As C's pow, with its special cases written out. `number_of` finds the number that fills a value."""
    is_ordinary = (base := number_of(x)) is not None and 0 < base < math.inf and base != 1
    if is_ordinary or not NEGATIVE_BASES.applies():
        return PLAIN_POWER(x, y, result=x.type)
    size = ir.abs_(x)
    value = PLAIN_POWER(size, y, result=x.type)
    if (exponent := number_of(y)) is not None and math.isfinite(exponent) and exponent != 0:
        if exponent % 1:
            return ir.select((x < 0) & (x > -math.inf), math.nan, value)
        return ir.select(ir.sign_bit(x), -value, value) if exponent % 2 else value
    return arithmetic.power(x, y, lambda *_: value)
