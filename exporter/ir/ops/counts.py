"""Operations whose result has a size that depends on data. Each defines the symbol in its `defines`.

Later nodes use the symbol by name, so such a node is live for as long as its symbol is.
"""

from __future__ import annotations

import numpy as np

from ..graph import Op, Operand, Value, cursor
from ..sizes import Size, SymSize
from ..types import DType, TensorType
from .checks import require
from .elementwise import select
from .indexing import put
from .reductions import cumsum
from .shape import convert, full, iota, pad_axis, slice_axis


def _nonzero_type(mask: TensorType, defines: SymSize) -> TensorType:
    require(mask.dtype is DType.BOOL, "the operand must be bool")
    return TensorType((defines,), DType.I64)


def _new_size_type(count: TensorType, defines: SymSize) -> TensorType:
    require(count == TensorType((), DType.I64), "needs an int64 scalar")
    return TensorType((defines, 0), DType.F32)


NONZERO = Op(
    "nonzero",
    _nonzero_type,
    lambda mask, defines: np.flatnonzero(mask),
    signature="mask, *, defines",
    doc="The row-major positions of the true elements, in order. Their number is the symbol `defines`.",
)
NEW_SIZE = Op(
    "new_size",
    _new_size_type,
    lambda count, defines: np.zeros((int(count), 0)),
    signature="count, *, defines",
    doc="Binds the symbol `defines` to a count, which is not negative. The result has no elements, and "
    "only carries the size.",
)


def nonzero(mask: Value) -> Value:
    """Reuses the node of an equal mask, so that two selections by that mask have provably equal sizes."""
    graph = cursor().graph
    for node in graph.nodes:
        if node.op is NONZERO and node.inputs[0] is mask:
            return node.output
    return NONZERO(mask, defines=graph.scope.declare_unknown(mask.numel))


def packed_positions(flags: Value) -> Value:
    """What `nonzero` gives for a vector, followed by zeros up to that vector's length."""
    (length,) = flags.shape
    places = select(flags, cumsum(convert(flags, DType.I64), 0) - 1, length)
    return slice_axis(put(full([length + 1], 0, DType.I64), places, iota(length)), 0, 0, length)


def size_from(count: Value, high: Size | None = None) -> SymSize:
    """A value as a size. Targets that pad need `high`, the most that it can be."""
    return NEW_SIZE(count, defines=cursor().graph.scope.declare_unknown(high)).shape[0]


def resize_axis(x: Value, axis: int, size: Size, fill: Operand = 0) -> Value:
    """Cut the axis, or pad its end."""
    return pad_axis(x, axis, 0, size - x.shape[axis], fill)
