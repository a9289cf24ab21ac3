"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch

from exporter import ir
from exporter.frontend.lowering.registry import aten, decomposition, widened
from exporter.ir import Value

from .arithmetic import scaled

widened(aten.mm.default, aten.bmm.default)(ir.matmul)


@widened(aten.mv)
def mv(matrix: Value, vector: Value) -> Value:
    return ir.squeeze(matrix @ vector[:, None], 1)


@widened(aten.dot, aten.vdot)
def dot(a: Value, b: Value) -> Value:
    return ir.reduce_sum(a * b)


def _blend(bias: Value, product: Value, beta: Any, alpha: Any) -> Value:
    """A beta of 0 ignores the bias, even where it is NaN."""
    return scaled(product, alpha) if beta == 0 else scaled(product, alpha) + scaled(bias, beta)


@widened(aten.addmm.default)
def addmm(bias: Value, left: Value, right: Value, *, beta: Any, alpha: Any) -> Value:
    if beta != 1 or alpha != 1 or bias.shape != right.shape[1:] or not left.dtype.is_float:
        return _blend(bias, left @ right, beta, alpha)
    flipped = right.made_by("transpose")
    return ir.linear(left, flipped.inputs[0] if flipped else right, bias, transposed=flipped is not None)


@widened(aten.baddbmm.default)
def baddbmm(bias: Value, left: Value, right: Value, *, beta: Any, alpha: Any) -> Value:
    return _blend(bias, left @ right, beta, alpha)


@widened(aten.addbmm)
def addbmm(bias: Value, left: Value, right: Value, *, beta: Any, alpha: Any) -> Value:
    return _blend(bias, ir.reduce_sum(left @ right, 0), beta, alpha)


@widened(aten.addmv)
def addmv(bias: Value, matrix: Value, vector: Value, *, beta: Any, alpha: Any) -> Value:
    return _blend(bias, mv(matrix, vector), beta, alpha)


@widened(aten._int_mm.default)
def int_mm(left: Value, right: Value) -> Value:
    return ir.convert(left, ir.DType.I32) @ ir.convert(right, ir.DType.I32)


@widened(aten._grouped_mm.default)
def grouped_mm(left: Value, right: Value, ends: Value | None, bias: Value | None, _: Any) -> Value:
    """The groups split a matrix's rows, columns or inner axis. Each group's product is taken in full."""
    if bias is not None:
        raise ir.Inexpressible("a grouped matrix product takes no bias on the CPU")
    if ends is None:
        return left @ right
    places = ir.iota(left.shape[0] if right.rank == 3 else right.shape[left.rank - 2], ends.dtype)
    member = (places < ends[:, None]) & (places >= ir.pad_axis(ends, 0, 1, -1)[:, None])
    if left.rank == right.rank:
        return ir.select(member[:, None], left, 0) @ ir.select(member[..., None], right, 0)
    return ir.reduce_sum(
        ir.select(member[..., None] if right.rank == 3 else member[:, None], left @ right, 0), 0
    )


@decomposition(aten._trilinear.default)
def trilinear(*arguments: Any) -> torch.Tensor:
    """The product of three tensors, each of which lacks some axes, summed over some axes."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].dim() + len(lacking[0])
    *operands, result = (
        "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in axes and axis - rank not in axes)
        for axes in (*lacking, summed)
    )
    return torch.einsum(f"{','.join(operands)}->{result}", *tensors)
