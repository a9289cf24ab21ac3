"""Reading and writing at computed positions.

Indices are int32 or int64, and lie in [0, size). A rule checks the model's indices with `in_range`, and the
pass "make-safe" clamps any that are not proved to fit; the interpreter raises IndexError. Writes combine by
set, add, mul, max or min, and NaN wins max and min.
Which of several `set`s of one element wins is unspecified.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..graph import Op, Value
from ..traits import Trait
from ..types import DType, TensorType
from .checks import axis_of, replaced, require, same_dtype, same_shape
from .shape import along, broadcast, flatten, reshape

_COMBINERS: dict[str, Callable[..., None]] = {
    "add": np.add.at,
    "mul": np.multiply.at,
    "max": np.maximum.at,
    "min": np.minimum.at,
}


def _require_indices(indices: TensorType) -> None:
    require(indices.dtype in (DType.I32, DType.I64), "indices must be int32 or int64")


def _in_range(indices: np.ndarray, size: int) -> np.ndarray:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        raise IndexError(f"an index is outside an axis of size {size}")
    return indices


def _take_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    _require_indices(indices)
    return TensorType(replaced(x.shape, axis, *indices.shape), x.dtype)


def _gather_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    _require_indices(indices)
    same_shape(replaced(x.shape, axis), replaced(indices.shape, axis))
    return TensorType(indices.shape, x.dtype)


def _written_type(x: TensorType, read: TensorType, updates: TensorType, combine: str) -> TensorType:
    require(
        combine == "set" or (combine in _COMBINERS and x.dtype is not DType.BOOL),
        f"combine={combine!r} is not defined for {x.dtype}",
    )
    same_dtype(x, updates)
    same_shape(read.shape, updates.shape)
    return x


def _put_type(x: TensorType, indices: TensorType, updates: TensorType, axis: int, combine: str) -> TensorType:
    require(indices.rank == 1, "indices must be a vector")
    return _written_type(x, _take_type(x, indices, axis), updates, combine)


def _scatter_type(
    x: TensorType, indices: TensorType, updates: TensorType, axis: int, combine: str
) -> TensorType:
    return _written_type(x, _gather_type(x, indices, axis), updates, combine)


def _write(
    x: np.ndarray, key: tuple[np.ndarray | slice, ...], updates: np.ndarray, combine: str
) -> np.ndarray:
    result = x.copy()
    if combine == "set":
        result[key] = updates
    else:
        _COMBINERS[combine](result, key, updates)
    return result


def _put(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int, combine: str) -> np.ndarray:
    return _write(x, (slice(None),) * axis + (_in_range(indices, x.shape[axis]),), updates, combine)


def _scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int, combine: str) -> np.ndarray:
    key: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    key[axis] = _in_range(indices, x.shape[axis])
    return _write(x, tuple(key), updates, combine)


def _expand_put(x: Value, indices: Value, updates: Value, axis: int, combine: str) -> Value:
    return scatter(x, broadcast(along(indices, axis, x.rank), updates.shape), updates, axis, combine)


TAKE = Op(
    "take",
    _take_type,
    lambda x, indices, axis: x.take(_in_range(indices, x.shape[axis]), axis),
    signature="x, indices, *, axis",
    traits={Trait.INDEXED, Trait.MOVES_DATA},
    doc="The whole slices of x at the indices, whose shape replaces the axis.",
)
PUT = Op(
    "put",
    _put_type,
    _put,
    _expand_put,
    signature="x, indices, updates, *, axis, combine",
    traits={Trait.INDEXED, Trait.WRITES, Trait.ACCUMULATES},
    doc="x with the updates written to the whole slices at a vector of indices.",
)
GATHER = Op(
    "gather",
    _gather_type,
    lambda x, indices, axis: np.take_along_axis(x, _in_range(indices, x.shape[axis]), axis),
    signature="x, indices, *, axis",
    traits={Trait.INDEXED, Trait.MOVES_DATA},
    doc="Reads along the axis, with one index for each element of the result.",
)
SCATTER = Op(
    "scatter",
    _scatter_type,
    _scatter,
    signature="x, indices, updates, *, axis, combine",
    traits={Trait.INDEXED, Trait.WRITES, Trait.ACCUMULATES},
    doc="x with the updates written along the axis, with one index for each update.",
)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    return TAKE(x, indices, axis=axis_of(axis, x.rank))


def put(x: Value, indices: Value, updates: Value, axis: int = 0, combine: str = "set") -> Value:
    """The inverse of `take`. The updates broadcast to the shape that `take` would give."""
    axis = axis_of(axis, x.rank)
    updates = broadcast(updates, replaced(x.shape, axis, *indices.shape))
    updates = reshape(updates, replaced(x.shape, axis, indices.numel))
    return PUT(x, flatten(indices), updates, axis=axis, combine=combine)


def gather(x: Value, indices: Value, axis: int) -> Value:
    return GATHER(x, indices, axis=axis_of(axis, x.rank))


def scatter(x: Value, indices: Value, updates: Value, axis: int, combine: str = "set") -> Value:
    return SCATTER(x, indices, updates, axis=axis_of(axis, x.rank), combine=combine)
