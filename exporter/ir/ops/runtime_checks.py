"""Checks on values, for the places where PyTorch raises an error.

A check stays in the graph even if nothing uses its result, and counts only when its branch or its loop's
body runs. A failed check does not stop the program: the call's results are thrown away afterwards.
"""

from __future__ import annotations

import numpy as np

from ..errors import CheckFailure
from ..graph import Op, Value
from ..sizes import Size
from ..traits import Trait
from ..types import DType, TensorType
from . import checks
from .elementwise import clamp


def _require_type(condition: TensorType, message: str) -> TensorType:
    checks.require(condition.dtype is DType.BOOL, "the condition must be bool")
    return TensorType((), DType.BOOL)


def _require(condition: np.ndarray, message: str) -> bool:
    if not condition.all():
        raise CheckFailure(message)
    return True


def _in_range_type(x: TensorType, low: Size, high: Size, message: str) -> TensorType:
    checks.require(x.dtype in (DType.I32, DType.I64), "the operand must be int32 or int64")
    return x


def _in_range(x: np.ndarray, low: int, high: int, message: str) -> np.ndarray:
    _require((x >= low) & (x <= high), message)
    return x


def _expand_in_range(x: Value, low: Size, high: Size, message: str) -> Value:
    require((x >= low) & (x <= high), message)
    return clamp(x, low, high)


REQUIRE = Op(
    "require",
    _require_type,
    _require,
    signature="condition, *, message",
    traits={Trait.CHECKS},
    doc="Fails the call unless every element is true. The scalar result is a token that nothing reads.",
)
IN_RANGE = Op(
    "in_range",
    _in_range_type,
    _in_range,
    _expand_in_range,
    signature="x, *, low, high, message",
    traits={Trait.CHECKS},
    doc="Fails the call unless every element is from `low` to `high`. Gives x clamped to that range.",
)


def require(condition: Value, message: str) -> None:
    """Fail the call unless every element is true. The message says what is wrong, and gets the line added.

    A rule may call this, and so may any pass that runs before "gather-checks".
    """
    if 0 not in condition.shape:
        REQUIRE(condition, message=message)


def in_range(x: Value, low: Size, high: Size, message: str) -> Value:
    """x, checked and clamped. Unlike a `require`, this check can become a guard or move to the manifest."""
    return x if 0 in x.shape else IN_RANGE(x, low=low, high=high, message=message)
