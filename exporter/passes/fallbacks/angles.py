"""The sine and cosine of any float32, for a target whose own are right only for small angles.

The angle is reduced with float32 arithmetic alone, after Payne and Hanek. It is a whole number times a
power of two, and a table holds the fraction of a turn that each power of two makes.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import numpy as np

from exporter import ir
from exporter.departures import Reproducer, for_iree
from exporter.ir import DType, Value

from .weaker import SMALL_SIN

LARGE_ANGLES = for_iree(
    "large-angles",
    "IREE and Sophgo's chips reduce an angle in float32, so the error of `sin` and `cos` grows with it.",
    "An exact reduction of the angle: in int64 on linalg, and otherwise in float32 with a table.",
    "`sin` and `cos` lose digits as the angle grows",
    needs={
        "linalg": ["int64", "int32", "arith.bitcast", "arith.muli", "arith.shli", "arith.select"],
        "tosa": ["int32", "tosa.gather", "tosa.log", "tosa.floor", "tosa.select", "tosa.cast"],
        "tpu-top": ["top.Gather", "top.Log", "top.Floor", "top.Where"],
    },
    reproducer=Reproducer("tosa", "lambda x: (x.sin(), x.cos())", "tensor([6e4, 1e7])"),
)
# 1 / (2 pi), to 168 bits.
TURNS_PER_RADIAN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F, 2**168)
# Products of two digits of this base, and sums of two such products, are exact in float32.
_BASE, _DIGITS = 4096, 4
_PRECISION, _HIGHEST_EXPONENT = 24, 128


@functools.cache
def _table() -> np.ndarray:
    """For each exponent: the inverse of its unit, the signed digits of that unit's turns, and the rest."""
    columns = []
    for exponent in range(_HIGHEST_EXPONENT + 1):
        unit = Fraction(2) ** (exponent - _PRECISION)
        rest, digits = unit * TURNS_PER_RADIAN, []
        rest -= round(rest)
        for place in range(1, _DIGITS + 1):
            digits.append(round(rest * _BASE**place))
            rest -= Fraction(digits[-1], _BASE**place)
        columns.append([float(1 / unit), *digits, float(rest)])
    return np.array(columns, np.float32).T.copy()


def _nearest(x: Value) -> Value:
    return ir.floor(x + 0.5)


def _fraction(x: Value) -> Value:
    return x - _nearest(x)


def _turns(size: Value) -> tuple[Value, Value, Value]:
    """The fraction of a turn in an angle of 0.75 or more, as three terms of which the first is exact."""
    # Of a quarter of the angle, since one chip's logarithm is wrong for the largest floats.
    exponent = _nearest(ir.log(ir.maximum(size, 1) * 0.25) * (1 / math.log(2)) + 2)
    exponent = ir.select(size < math.inf, exponent, 0)
    column = ir.convert(ir.clamp(exponent, 0, _HIGHEST_EXPONENT), DType.I32)
    scale, first, second, third, fourth, rest = (ir.take(ir.constant(row), column) for row in _table())
    whole = size * scale
    high = _nearest(whole * (1 / _BASE))
    low = whole - high * _BASE
    coarse = _fraction((low * first + high * second) * _BASE**-1)
    coarse += _fraction((low * second + high * third) * _BASE**-2)
    return coarse, (low * third + high * fourth) * _BASE**-3, low * fourth * _BASE**-4 + whole * rest


def sine(x: Value, quarter_turns: int = 0) -> Value | None:
    """sin(x + quarter_turns * pi / 2), for 0 or 1 quarter turns."""
    if x.dtype is not DType.F32:
        return None
    size = ir.abs_(x)
    coarse, fine, finest = _turns(size)
    coarse = _fraction(coarse) + 0.25 if quarter_turns else coarse
    halves = _nearest(coarse * 2)
    angle = (coarse - halves * 0.5 + fine + finest) * (2 * math.pi)
    negative = ir.eq(ir.abs_(halves), 1)
    angle = ir.select(negative if quarter_turns else negative ^ (x < 0), -angle, angle)
    angle = ir.select(size < 0.75, math.pi / 2 - size if quarter_turns else x, angle)
    value = SMALL_SIN(ir.abs_(angle))
    return ir.select(angle > 0, value, ir.select(angle < 0, -value, angle))


def cosine(x: Value) -> Value | None:
    return sine(x, quarter_turns=1)
