"""Sizes and guards as JSON expressions.

An expression is a number, a symbol's name, or `[operator, *operands]`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from msgspec import Meta

if TYPE_CHECKING:
    Expression: TypeAlias = int | float | str | Sequence["Expression"]
    Size: TypeAlias = int | str | Sequence[Expression]
else:
    # msgspec cannot follow a recursive alias, so `is_expression` checks the inside of a list.
    _Operation = Annotated[list, Meta(extra_json_schema={"$ref": "#/$defs/Operation"})]
    Expression = bool | int | float | str | _Operation
    Size = Annotated[int, Meta(ge=0)] | str | _Operation

OPERATORS: dict[str, Callable[..., float]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *terms: math.prod(terms),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "truediv": operator.truediv,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "not": operator.not_,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
}
# The other operators take one operand or more.
OPERAND_COUNTS = {"floor": 1, "ceil": 1, "trunc": 1, "not": 1} | dict.fromkeys(
    ("floordiv", "mod", "truediv", "eq", "ne", "lt", "le"), 2
)
_INFIX = {
    "add": "+", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "and", "or": "or",
}  # fmt: skip


def is_expression(data: object) -> bool:
    if not isinstance(data, list):
        return isinstance(data, (int, str)) or (isinstance(data, float) and math.isfinite(data))
    if len(data) < 2 or not isinstance(data[0], str) or data[0] not in OPERATORS:
        return False
    name, *operands = data
    return len(operands) == OPERAND_COUNTS.get(name, len(operands)) and all(map(is_expression, operands))


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    """An int for a size, a bool for a guard, and possibly a float for a part of either."""
    if isinstance(expression, (list, tuple)):
        return OPERATORS[expression[0]](*(evaluate(operand, sizes) for operand in expression[1:]))
    return sizes[expression] if isinstance(expression, str) else expression


def holds(guard: Expression, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(guard, sizes))
    except ZeroDivisionError:
        return False


def substitute(expression: Expression, sizes: Mapping[str, int]) -> Expression:
    if isinstance(expression, (list, tuple)):
        return [expression[0], *(substitute(operand, sizes) for operand in expression[1:])]
    return sizes.get(expression, expression) if isinstance(expression, str) else expression


def symbols_in(expression: Expression) -> set[str]:
    if isinstance(expression, (list, tuple)):
        return set().union(*map(symbols_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def describe(expression: Expression, nested: bool = False) -> str:
    """The expression as Python would write it."""
    if not isinstance(expression, (list, tuple)):
        return str(expression)
    name, *operands = expression
    if name not in _INFIX:
        return f"{name}({', '.join(map(describe, operands))})"
    text = f" {_INFIX[name]} ".join(describe(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text


def describe_shape(shape: Iterable[Expression]) -> str:
    return f"[{', '.join(map(describe, shape))}]"
