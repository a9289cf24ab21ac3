"""Inverse trigonometric and hyperbolic functions, written so that they neither overflow nor cancel.

These are not operations. A target that has one of the functions recognises its formula.
"""

from __future__ import annotations

import math

from ..graph import Value
from . import elementwise as e

# Beyond this, x * x + 1 is x * x.
_HUGE = 2.0**28


def odd(x: Value, of_magnitude: Value) -> Value:
    """An odd function, from its value at the magnitude of x."""
    return e.select(x < 0, -of_magnitude, of_magnitude)


def atan(x: Value) -> Value:
    return e.atan2(x, 1)


def asin(x: Value) -> Value:
    return e.atan2(x, e.sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return e.atan2(e.sqrt((1 - x) * (1 + x)), x)


def _half_exp(x: Value) -> Value:
    root = e.exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    size = e.abs_(x)
    grown = e.expm1(size)
    return odd(x, e.select(size < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(size)))


def cosh(x: Value) -> Value:
    size = e.abs_(x)
    grown = e.exp(size)
    return e.select(size < 20, (grown + 1 / grown) * 0.5, _half_exp(size))


def asinh(x: Value) -> Value:
    size = e.abs_(x)
    near = e.log1p(size + x * x / (e.sqrt(x * x + 1) + 1))
    return odd(x, e.select(size < _HUGE, near, e.log(size) + math.log(2)))


def acosh(x: Value) -> Value:
    near = e.log1p(x - 1 + e.sqrt(x - 1) * e.sqrt(x + 1))
    return e.select(x < _HUGE, near, e.log(x) + math.log(2))


def atanh(x: Value) -> Value:
    size = e.abs_(x)
    return odd(x, e.log1p(size * 2 / (1 - size)) * 0.5)
