"""The tables of rules and decompositions, and the decorators that fill them.

A rule takes an operator's arguments in the order of its schema, defaults filled in, with tensors as IR
values, sizes as IR sizes and dtypes as IR dtypes. It may also ask, by keyword, for `out` (the result's type,
or a list of them) and for `site` (the `Site` that is being lowered). It returns the results, or
NotImplemented to leave the node to a decomposition, or raises `ir.Inexpressible` with a reason for the user.

A node with a complex operand or result goes to the complex rules instead. There a complex tensor is a
`Complex`, and the type of a complex result is the type of its parts.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from exporter import ir
from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable

from .pairs import Complex
from .promotion import numeric, widen

# The operators that have a rule, but that this release of PyTorch lacks.
ABSENT: set[str] = set()


class _Absent:
    def __getattr__(self, overload: str) -> _Absent:
        return self


class _Operators:
    """Lets a rule name an operator that only some releases of PyTorch have."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        if (op := getattr(getattr(torch.ops, self._namespace), name, None)) is None:
            ABSENT.add(f"{self._namespace}.{name}")
        return op or _Absent()


aten: Any = _Operators("aten")
prims: Any = _Operators("prims")

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    keywords: frozenset[str]  # The names of the rule's parameters.


RULES = OperatorTable[Rule]("rule")
FALLBACK_RULES = OperatorTable[Rule]("fallback rule")
COMPLEX_RULES = OperatorTable[Rule]("complex rule")
# Operators that are linear over the reals, so that their real rule serves each part of a complex tensor.
PARTWISE: set[Any] = set()
# Written in torch code, and tried before PyTorch's own.
DECOMPOSITIONS = OperatorTable[Callable[..., Any]]("decomposition")


def overloads(*ops: Any) -> Iterator[Any]:
    """An operator without an overload name stands for all its overloads. A string names a custom one."""
    for op in ops:
        if isinstance(op, torch_private.OpOverloadPacket):
            yield from (getattr(op, name) for name in op.overloads())
        elif not isinstance(op, _Absent):
            yield op


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def rule(*ops: Any, table: OperatorTable[Rule] = RULES) -> Callable[[F], F]:
    """The rule sees its operands as they are, and must give the result's exact type."""

    def register(function: F) -> F:
        table.register(overloads(*ops), Rule(function, _keywords(function)))
        return function

    return register


# Tried when the operator's rule cannot go on, because it cannot compare sizes that depend on data.
fallback_rule = functools.partial(rule, table=FALLBACK_RULES)


def _converting(
    prepare: Callable[[Any, Any], Any], table: OperatorTable[Rule] = RULES
) -> Callable[..., Callable[[F], F]]:
    """A kind of rule whose operands go through `prepare`, and whose results are converted to their types."""

    def decorator(*ops: Any) -> Callable[[F], F]:
        def register(function: F) -> F:
            keywords = _keywords(function)

            @functools.wraps(function)
            def lower(*args: Any, out: Any, **kwargs: Any) -> Any:
                extra = {"out": out} if "out" in keywords else {}
                return _fit(function(*[prepare(arg, out) for arg in args], **kwargs, **extra), out)

            table.register(overloads(*ops), Rule(lower, keywords | {"out"}))
            return function

        return register

    return decorator


def _fit(result: Any, out: Any) -> Any:
    if result is NotImplemented or result is None or out is None:
        return result
    if isinstance(out, list):
        return [_fit(*pair) for pair in zip(result, out, strict=True)]
    if isinstance(result, Complex):
        return result.map(_fit, out)
    return ir.full(out.shape, result, out.dtype)


def _as_result(operand: Any, out: Any) -> Any:
    """Tensors are rounded to the result's dtype before they are widened. Numbers are not."""
    dtype = (out[0] if isinstance(out, list) else out).dtype
    if isinstance(operand, ir.Value):
        return numeric(widen(ir.convert(operand, dtype)))
    if isinstance(operand, (int, float, ir.SymSize)):
        return numeric(ir.constant(operand, dtype.accumulator))
    return operand


# The rule sees half-precision tensors in float32.
widened = _converting(lambda operand, out: widen(operand))
# The rule sees every positional tensor and number as a value of the result's dtype: float32 for a half
# type, and int32 for bool.
pointwise = _converting(_as_result)
# The rule sees its operands as they are. A real result stands for a complex one where that is wanted.
complex_rule = _converting(lambda operand, out: operand, COMPLEX_RULES)
# The rule sees every positional tensor and number as a `Complex` of the result's precision.
complex_pointwise = _converting(
    lambda operand, out: Complex.of(operand, out.dtype.accumulator), COMPLEX_RULES
)


def decomposition(*ops: Any) -> Callable[[F], F]:
    """Writes an operator in torch code. It may return NotImplemented to leave the node to PyTorch's own."""

    def register(function: F) -> F:
        DECOMPOSITIONS.register(overloads(*ops), function)
        return function

    return register
