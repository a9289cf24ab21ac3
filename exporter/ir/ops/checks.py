"""Pieces of type rules."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import IRError
from ..sizes import Size, require_equal
from ..types import TensorType


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise IRError(problem)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> None:
    if left != right:
        require(len(left) == len(right), f"shapes {left} and {right} differ in rank")
        for one, other in zip(left, right, strict=True):
            require_equal(one, other)


def same_dtype(first: TensorType, *others: TensorType) -> None:
    for other in others:
        if other.dtype is not first.dtype:  # `require` would format the message for every node.
            raise IRError(f"dtypes {first.dtype} and {other.dtype} differ")


def same_type(first: TensorType, *others: TensorType) -> TensorType:
    same_dtype(first, *others)
    for other in others:
        same_shape(first.shape, other.shape)
    return first


def like_first(first: TensorType, *others: TensorType, **_: object) -> TensorType:
    """The type rule of a floating-point operation that keeps its first operand's type."""
    require(first.dtype.is_float, "needs floating-point operands")
    same_dtype(first, *others)
    return first


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> tuple[Size, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
