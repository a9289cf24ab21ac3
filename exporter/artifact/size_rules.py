"""Solves the guards on one size, so that they can be stated in words."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .sizes import OPERATORS, Expression, symbols_in

# Every size below this is tried.
_REACH = 1 << 17
_ON_ARRAYS: dict[str, Any] = OPERATORS | {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "not": np.logical_not,
    **{
        name: lambda *terms, of_two=of_two: functools.reduce(of_two, terms)
        for name, of_two in (
            ("min", np.minimum),
            ("max", np.maximum),
            ("and", np.logical_and),
            ("or", np.logical_or),
        )
    },
}


@dataclass(frozen=True)
class SizeRule:
    """The valid sizes are `low`, `low + step` and so on, up to `high`."""

    low: int
    high: int | None
    step: int | None  # None if they follow no such pattern.

    def __str__(self) -> str:
        if self.low == self.high:
            return str(self.low)
        span = f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"
        if self.step in (1, None):
            return span
        if self.step == 2 and self.low % 2:
            return f"an odd number, {span}"
        rest = f" plus {self.low % self.step}" if self.low % self.step else ""
        return f"a multiple of {self.step}{rest}, {span}"


def evaluate_over(expression: Expression, sizes: dict[str, Any]) -> Any:
    """For arrays of sizes."""
    if isinstance(expression, (list, tuple)):
        with np.errstate(all="ignore"):
            return _ON_ARRAYS[expression[0]](*(evaluate_over(operand, sizes) for operand in expression[1:]))
    return sizes[expression] if isinstance(expression, str) else np.asarray(expression)


def valid_sizes(name: str, low: int, high: int | None, guards: Iterable[Expression]) -> np.ndarray:
    """By the guards that name no other size, as far as sizes are tried."""
    sizes = np.arange(low, min(low + _REACH, np.inf if high is None else high + 1), dtype=np.int64)
    for guard in guards:
        if symbols_in(guard) == {name}:
            sizes = sizes[evaluate_over(guard, {name: sizes}).astype(bool)]
    return sizes


def solve(name: str, low: int, high: int | None, guards: Iterable[Expression]) -> SizeRule | None:
    """None if no size that is tried is valid."""
    if not len(sizes := valid_sizes(name, low, high, guards)):
        return None
    steps = np.unique(np.diff(sizes)) if len(sizes) > 1 else [1]
    goes_on = sizes[-1] + steps[-1] >= low + _REACH
    return SizeRule(
        int(sizes[0]), high if goes_on else int(sizes[-1]), int(steps[0]) if len(steps) == 1 else None
    )
