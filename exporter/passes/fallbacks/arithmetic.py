"""Stand-ins for elementwise primitives, and two weaker primitives that a target may have in their place."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir
from exporter.ir import DType, Value

from ..rewrite import Rewritten
from .division import quotient, remainder, square_root
from .positions import positions
from .weaker import PLAIN_POW, WHOLE_TO_INT


def _is_odd(whole: Value) -> Value:
    return ir.ne(ir.floor(whole * 0.5), whole * 0.5)


def power(x: Value, y: Value, plain: Callable[[Value, Value], Value]) -> Value:
    """C's pow. `plain` gets the base's size, and counts only where that is positive and all is finite."""
    size = ir.abs_(x)
    extreme = ir.eq(size, 0) | ir.is_inf(x) | ir.is_inf(y)
    value = ir.select(
        extreme, ir.select(ir.eq(size > 1, y > 0), ir.full_like(x, math.inf), 0), plain(size, y)
    )
    whole = ir.eq(ir.floor(y), y)
    value = ir.select(ir.sign_bit(x) & whole & _is_odd(y), -value, value)
    value = ir.select(ir.is_nan(x) | ir.is_nan(y) | ((x < 0) & ~whole & ~extreme), math.nan, value)
    return ir.select(ir.eq(y, 0) | ir.eq(x, 1) | (ir.eq(size, 1) & ir.is_inf(y)), 1, value)


def _guarded_pow(size: Value, y: Value) -> Value:
    base = ir.select((size > 0) & (size < math.inf), size, 1)
    return PLAIN_POW(base, ir.select(ir.abs_(y) < math.inf, y, 1))


def _round(x: Value) -> Value:
    below = ir.floor(x)
    excess = x - below
    return ir.select((excess > 0.5) | (ir.eq(excess, 0.5) & _is_odd(below)), ir.ceil(x), below)


def _convert(x: Value, dtype: DType) -> Value | None:
    if dtype is DType.BOOL:
        return ir.ne(x, 0)
    if x.dtype is DType.BOOL:
        return ir.select(x, ir.constant(1, dtype), 0)
    return ir.convert(WHOLE_TO_INT(ir.trunc(x)), dtype) if x.dtype.is_float and dtype.is_integer else None


def _either(a: Value, b: Value, takes_first: Value) -> Value:
    return ir.select(takes_first | ir.is_nan(a) if a.dtype.is_float else takes_first, a, b)


def _for_bool(stand_in: Callable[..., Value]) -> Callable[..., Value | None]:
    return lambda *operands: stand_in(*operands) if operands[-1].dtype is DType.BOOL else None


def _iota(length: ir.Size, dtype: DType) -> Value | None:
    return positions(length, dtype) if isinstance(length, int) else None


STAND_INS: dict[str, tuple[Callable[..., Rewritten], ...]] = {
    "div": (quotient,),
    "rem": (remainder,),
    "sqrt": (square_root, lambda x: ir.select(x > 0, ir.pow_(x, 0.5), ir.select(x < 0, math.nan, x))),
    "pow": (lambda x, y: power(x, y, _guarded_pow),),
    "round": (_round,),
    "floor": (lambda x: -ir.ceil(-x),),
    "ceil": (lambda x: -ir.floor(-x),),
    "neg": (lambda x: x * -1,),
    "abs": (lambda x: ir.select(x < 0, -x, ir.select(ir.eq(x, 0), 0, x)),),
    "sub": (lambda a, b: a + -b,),
    "maximum": (lambda a, b: _either(a, b, a > b),),
    "minimum": (lambda a, b: _either(a, b, a < b),),
    "eq": (_for_bool(lambda a, b: ~(a ^ b)), lambda a, b: ~ir.ne(a, b)),
    "ne": (_for_bool(ir.xor), lambda a, b: ~ir.eq(a, b)),
    "lt": (lambda a, b: b > a,),
    "gt": (lambda a, b: b < a,),
    "le": (lambda a, b: b >= a,),
    "ge": (lambda a, b: b <= a, lambda a, b: (a > b) | ir.eq(a, b)),
    "not": (lambda x: x ^ (True if x.dtype is DType.BOOL else -1),),
    "and": (_for_bool(lambda a, b: ir.select(a, b, a)),),
    "or": (_for_bool(lambda a, b: ir.select(a, a, b)),),
    "xor": (lambda a, b: (a | b) & ~(a & b),),
    "select": (_for_bool(lambda test, a, b: (test & a) | (~test & b)),),
    "convert": (_convert,),
    "iota": (_iota,),
}
