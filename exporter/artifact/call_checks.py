"""Checks the arrays of a call against the entry's signature: dtypes, shapes, ranges, guards and indices."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exporter.errors import UsageError

from .manifest import Signature, TensorSpec
from .sizes import Expression, describe, describe_shape, evaluate, holds, symbols_in


def check_call(signature: Signature, arrays: Mapping[str, np.ndarray], values: bool = True) -> dict[str, int]:
    """Each symbol's value, for the caller's arrays by name. Raises unless the program is valid for them.

    With `values` false, the elements of index inputs are not looked at.
    """
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    sizes = signature.sizes_from({name: array.shape for name, array in arrays.items()})
    for spec in specs:
        _check_dtype_and_rank(spec, arrays[spec.name])
    for symbol in signature.symbols:
        value = sizes.get(symbol.name)
        if value is not None and (value < symbol.min or (symbol.max is not None and value > symbol.max)):
            allowed = f"{symbol.min} or more" if symbol.max is None else f"{symbol.min} to {symbol.max}"
            why = f" ({symbol.note})" if symbol.note and value < symbol.min else ""
            raise UsageError(f"{symbol.name} is {value}, but the program is valid for {allowed}{why}")
    for guard in signature.input_guards:
        check_guard(guard, sizes)
    for spec in specs:
        _check_sizes(spec, arrays[spec.name], sizes)
        if values:
            _check_indices(spec, arrays[spec.name], sizes)
    return sizes


def check_guard(guard: Expression, sizes: Mapping[str, int], remark: str = "") -> None:
    if not holds(guard, sizes):
        values = ", ".join(f"{name} is {sizes[name]}" for name in sorted(symbols_in(guard)))
        raise UsageError(f"the program is valid only when {describe(guard)}, but {values}{remark}")


def _wrong_shape(spec: TensorSpec, array: np.ndarray, detail: str = "") -> UsageError:
    expected = describe_shape(spec.shape)
    return UsageError(f"{spec.name} has shape {list(array.shape)}, but the program takes {expected}{detail}")


def _check_dtype_and_rank(spec: TensorSpec, array: np.ndarray) -> None:
    if array.dtype != spec.numpy_dtype:
        raise UsageError(f"{spec.name} is {array.dtype}, but the program takes {spec.dtype}")
    if array.ndim != len(spec.shape):
        raise _wrong_shape(spec, array)


def _check_sizes(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    for size, expected, actual in zip(spec.shape, spec.shape_at(sizes), array.shape, strict=True):
        if expected not in (None, actual):
            detail = "" if isinstance(size, int) else f", where {describe(size)} is {expected}"
            raise _wrong_shape(spec, array, detail)


def _check_indices(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    if spec.value_range is not None and array.size:
        low, high = (evaluate(bound, sizes) for bound in spec.value_range)
        if not low <= array.min() <= array.max() <= high:
            value = array.min() if array.min() < low else array.max()
            raise UsageError(f"{spec.name} holds {value}, but it is used as an index from {low} to {high}")
