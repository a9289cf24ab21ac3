"""PyTorch's dtypes and its rules for mixing them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from exporter import ir

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in ir.DType if dtype.bits > 4}
_TORCH_DTYPES = {dtype: original for original, dtype in _DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> ir.DType:
    if dtype not in _DTYPES:
        raise ir.Inexpressible(f"the dtype {dtype} is not supported")
    return _DTYPES[dtype]


def _promote(left: ir.DType, right: ir.DType) -> ir.DType:
    return _DTYPES[torch.promote_types(_TORCH_DTYPES[left], _TORCH_DTYPES[right])]


def _category(dtype: ir.DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _number_dtype(number: Any) -> ir.DType:
    if isinstance(number, float):
        return dtype_of(torch.get_default_dtype())
    return ir.DType.BOOL if isinstance(number, bool) else ir.DType.I64


def result_dtype(*operands: Any) -> ir.DType:
    """Tensors outrank those of rank 0, which outrank numbers, unless the lesser is of a higher category."""
    values = [operand for operand in operands if isinstance(operand, ir.Value)]
    ranks = (
        [value.dtype for value in values if value.rank],
        [value.dtype for value in values if not value.rank],
        [_number_dtype(operand) for operand in operands if not isinstance(operand, ir.Value)],
    )
    result, *lesser = [functools.reduce(_promote, dtypes) for dtypes in ranks if dtypes]
    for dtype in lesser:
        result = dtype if _category(dtype) > _category(result) else result
    return result


def promote(*operands: Any) -> list[ir.Value]:
    dtype = result_dtype(*operands)
    return [ir.as_value(operand, dtype) for operand in operands]


def widen(x: Any) -> Any:
    """A half-precision value in float32, where PyTorch computes on it. Anything else stays as it is."""
    if isinstance(x, list):
        return [widen(item) for item in x]
    return ir.convert(x, x.dtype.accumulator) if isinstance(x, ir.Value) else x


def numeric(x: ir.Value) -> ir.Value:
    """A bool as an integer, for operations that the IR has only on numbers."""
    return ir.convert(x, ir.DType.I32) if x.dtype is ir.DType.BOOL else x
