"""Comparisons in forms that both the interpreter and the chip get right.

Between two tensors, the interpreter's Greater is true for NaN, and so is the chip's Less. The chip's Equal
compares bits, so it tells -0.0 from 0.0. "Greater than a number" is right on both.
"""

from __future__ import annotations

import math

from exporter import ir

from .emitter import Emitter, Tensor

_EQUALITIES, _LESS = ir.op_names("eq", "ne"), ir.op_names("lt", "le")
_MIRRORED = ir.OpTable({"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"})
_MODES = ir.OpTable({
    "eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessOrEqual",
    "gt": "Greater", "ge": "GreaterOrEqual",
})  # fmt: skip


def broadcasting(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of an operation that broadcasts one of them itself."""
    return (a.compact, b) if a.source and not b.source else (a, b.compact)


def plain_comparison(e: Emitter, name: str, a: Tensor, b: Tensor | float) -> Tensor:
    if isinstance(b, Tensor):
        return e.op("Compare", a.shape, *broadcasting(a, b), mode=_MODES[name])
    return e.op("CompareConst", a.shape, a, mode=_MODES[name], const_val=b, inversed=False)


def negation(e: Emitter, test: Tensor) -> Tensor:
    return plain_comparison(e, "eq", test, 0.0)


def is_number(e: Emitter, x: Tensor) -> Tensor:
    return plain_comparison(e, "ge", x, -math.inf)


def _with_number(e: Emitter, name: str, x: Tensor, number: float, whole: bool) -> Tensor:
    if name in _EQUALITIES and number == 0:
        return plain_comparison(e, name, e.op("Abs", x.shape, x), 0.0)
    if name in _LESS and not whole:
        return plain_comparison(e, _MIRRORED[name], e.op("MulConst", x.shape, x, const_val=-1.0), -number)
    return plain_comparison(e, name, x, number)


def compare(e: Emitter, name: str, a: Tensor, b: Tensor | float, whole: bool = False) -> Tensor:
    """`whole` operands hold no NaN and no infinity."""
    if not isinstance(b, Tensor):
        return _with_number(e, name, a, b, whole)
    if b.number is not None:
        return _with_number(e, name, a, b.number, whole)
    if a.number is not None or (name in _LESS and not whole):
        return compare(e, _MIRRORED[name], b, a, whole)
    if whole and name not in _EQUALITIES:
        return plain_comparison(e, name, a, b)
    if name == "ge":
        return e.op("Mul", a.shape, plain_comparison(e, "ge", a, b), plain_comparison(e, "le", b, a))
    if a is b and name != "gt":
        return is_number(e, a) if name == "eq" else negation(e, is_number(e, a))
    by_difference = _with_number(e, name, e.op("Sub", a.shape, *broadcasting(a, b)), 0.0, whole)
    if whole or name == "gt":
        return by_difference
    # The difference of equal infinities is NaN.
    return e.op("Max" if name == "eq" else "Mul", a.shape, by_difference, plain_comparison(e, name, a, b))


def where(e: Emitter, test: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
    operands: list[Tensor | None] = []
    attributes: dict[str, object] = {}
    for side, branch in (("x", chosen), ("y", otherwise)):
        number = branch.number if isinstance(branch, Tensor) else branch
        operands.append(branch if isinstance(branch, Tensor) and number is None else None)
        if number is not None:
            attributes |= {f"{side}_is_const": True, f"{side}_const_val": number}
    return e.op("Where", test.shape, test, *operands, **attributes)
