"""Matrix products. Half types accumulate in float32, and an empty sum is zero."""

from __future__ import annotations

import numpy as np

from ..graph import Op, Value
from ..sizes import product, require_equal
from ..traits import Trait
from ..types import DType, TensorType
from .checks import require, same_dtype, same_shape
from .reductions import reduce_sum
from .shape import broadcast, broadcast_shapes, reshape, swap_axes


def _matmul_type(left: TensorType, right: TensorType) -> TensorType:
    same_dtype(left, right)
    require(left.rank >= 2 and right.rank >= 2 and left.dtype is not DType.BOOL, "needs matrices of numbers")
    same_shape(left.shape[:-2], right.shape[:-2])
    require_equal(left.shape[-1], right.shape[-2])
    return TensorType((*left.shape[:-1], right.shape[-1]), left.dtype)


def _expand_matmul(left: Value, right: Value) -> Value | None:
    # Only for integers, which matrix units often lack: the products take a whole extra axis of memory.
    return reduce_sum(left[..., None] * right[..., None, :, :], -2) if left.dtype.is_integer else None


MATMUL = Op(
    "matmul",
    _matmul_type,
    np.matmul,
    _expand_matmul,
    signature="left, right",
    doc="The product of [*batch, m, k] and [*batch, k, n], with equal batch axes.",
)


def matmul(left: Value, right: Value) -> Value:
    """The batch axes broadcast."""
    if right.rank == 2 and left.rank > 2:
        rows = reshape(left, (product(left.shape[:-1]), left.shape[-1]))
        return reshape(MATMUL(rows, right), (*left.shape[:-1], right.shape[-1]))
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return MATMUL(broadcast(left, batch + left.shape[-2:]), broadcast(right, batch + right.shape[-2:]))


def _linear_type(x: TensorType, weight: TensorType, *bias: TensorType, transposed: bool) -> TensorType:
    same_dtype(x, weight, *bias)
    require(weight.rank == 2 and x.rank >= 2, "needs a matrix of weights and rows of features")
    inner, outer = reversed(weight.shape) if transposed else weight.shape
    require_equal(x.shape[-1], inner)
    for vector in bias:
        same_shape(vector.shape, (outer,))
    return TensorType((*x.shape[:-1], outer), x.dtype)


def _expand_linear(x: Value, weight: Value, bias: Value | None = None, *, transposed: bool) -> Value:
    result = matmul(x, swap_axes(weight) if transposed else weight)
    return result if bias is None else result + bias


LINEAR = Op(
    "linear",
    _linear_type,
    expand=_expand_linear,
    signature="x, weight, bias=None, *, transposed",
    traits={Trait.COMPOSITE, Trait.ROW_WISE},
    doc="The product of [..., in] and [in, out], or [out, in] when transposed, plus a bias of [out].",
)


def linear(x: Value, weight: Value, bias: Value | None = None, *, transposed: bool = False) -> Value:
    return LINEAR(x, weight, *(() if bias is None else (bias,)), transposed=transposed)
