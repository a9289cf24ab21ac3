"""TOSA's operations on quantised levels."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.ir import DType, Node

from .emitter import Emitter, Tensor
from .rules import RULES


@RULES("rescale")
def _rescale(
    e: Emitter, node: Node, x: Tensor, multipliers: tuple[int, ...], shifts: tuple[int, ...], axis: int,
    zeros: tuple[int, int], dtype: DType,
) -> Tensor:  # fmt: skip
    """TOSA's channels are along the last axis."""
    rank, by_channel = len(x.shape), len(shifts) > 1
    order = [*(at for at in range(rank) if at != axis), axis] if by_channel else list(range(rank))
    x, flag = e.transpose(x, order), e.builder.attribute
    factors = e.constant(np.array(multipliers, np.int32)), e.constant(np.array(shifts, np.int8))
    result = e.op(
        "rescale", x.shape, dtype, x, *factors, e.filled(zeros[0], x.dtype), e.filled(zeros[1], dtype),
        scale32=flag(True), per_channel=flag(by_channel),
        input_unsigned=flag(False), output_unsigned=flag(False),
        rounding_mode=e.builder.parse("#tosa.rounding_mode<SINGLE_ROUND>"),
    )  # fmt: skip
    return e.transpose(result, np.argsort(order).tolist())


@RULES("table")
def _table(e: Emitter, node: Node, x: Tensor, levels: tuple[int, ...]) -> Tensor:
    return e.op("table", x.shape, DType.I8, x, e.constant(np.array(levels, np.int8)))


@RULES("saturate")
def _saturate(e: Emitter, node: Node, x: Tensor, low: int, high: int) -> Tensor:
    ends = {"min_val": e.builder.integer(low, "i8"), "max_val": e.builder.integer(high, "i8")}
    return e.op("clamp", x.shape, DType.I8, x, **ends)


@RULES("integer_matmul")
def _matmul(e: Emitter, node: Node, left: Tensor, right: Tensor, zeros: tuple[int, int]) -> Tensor:
    batch, shape = ir.product(left.shape[:-2]), node.output.shape
    operands = [e.reshape(x, (batch, *x.shape[-2:])) for x in (left, right)]
    points = [e.filled(zero, DType.I8) for zero in zeros]
    return e.reshape(e.op("matmul", (batch, *shape[-2:]), DType.I32, *operands, *points), shape)
