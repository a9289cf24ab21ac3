"""Checks the arrays of a call against the entry's signature: dtypes, shapes, ranges, guards and indices."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exporter.errors import InvalidValue, RuntimeFailure, UsageError

from .manifest import Role, Signature, TensorSpec, ValueCheck
from .size_rules import solve
from .sizes import Expression, describe, describe_shape, evaluate, holds, substitute, symbols_in
from .storage import in_model_shape


def check_call(signature: Signature, arrays: Mapping[str, np.ndarray], values: bool = True) -> dict[str, int]:
    """Each symbol's value, for the caller's arrays by name. Raises unless the program is valid for them.

    With `values` false, the elements of index inputs are not looked at.
    """
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    sizes = signature.sizes_from({name: array.shape for name, array in arrays.items()})
    for spec in specs:
        _check_dtype_and_rank(spec, arrays[spec.name])
    check_symbols(signature, sizes)
    for spec in specs:
        _check_sizes(spec, arrays[spec.name], sizes)
        if values:
            check_values(spec, arrays[spec.name], sizes)
    return sizes


def check_symbols(signature: Signature, sizes: Mapping[str, int]) -> None:
    """Raises unless the sizes are within their ranges and satisfy the guards."""
    for symbol in signature.symbols:
        value = sizes.get(symbol.name)
        if value is not None and (value < symbol.min or (symbol.max is not None and value > symbol.max)):
            allowed = solve(symbol.name, symbol.min, symbol.max, signature.guards)
            why = f" ({symbol.note})" if symbol.note and value < symbol.min else ""
            raise UsageError(f"{symbol.name} is {value}, but the program is valid for {allowed}{why}")
    for guard in signature.input_guards:
        if not holds(guard, sizes):
            _refuse_in_words(signature, guard, sizes)
            check_guard(guard, sizes)


def _refuse_in_words(signature: Signature, guard: Expression, sizes: Mapping[str, int]) -> None:
    """With the other sizes as they are, the guards are solved for each size that this one names."""
    for symbol in signature.symbols:
        if symbol.name in symbols_in(guard):
            others = {name: size for name, size in sizes.items() if name != symbol.name}
            guards = [substitute(each, others) for each in signature.input_guards]
            if (rule := solve(symbol.name, symbol.min, symbol.max, guards)) and rule.step:
                given = " and ".join(
                    f"{name} is {others[name]}" for name in sorted(symbols_in(guard) & others.keys())
                )
                raise UsageError(
                    f"{symbol.name} is {sizes[symbol.name]}, but {f'when {given}, ' * bool(given)}"
                    f"the program is valid only for {rule}"
                )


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


def check_values(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    """Raises unless the stored array's elements are valid indices. A weight's checks need no sizes."""
    checks = spec.value_checks or ([ValueCheck(*spec.value_range, place="")] if spec.value_range else [])
    for check in checks:
        low, high = evaluate(check.low, sizes), evaluate(check.high, sizes)
        part = tuple(slice(*(evaluate(end, sizes) for end in axis)) for axis in check.part or ())
        elements = np.asarray(in_model_shape(spec, array)[part])
        if not elements.size or low <= elements.min() <= elements.max() <= high:
            continue
        outside = np.setdiff1d(elements[~((elements >= low) & (elements <= high))], check.also)
        if outside.size:
            value = outside[0] if outside[0] < low else outside[-1]
            value = int(value) if np.isfinite(value) else value  # A target may hold integers as floats.
            raise InvalidValue(f"{spec.name} holds {value}, but {_allowed(check, low, high)}")


def _allowed(check: ValueCheck, low: int, high: int) -> str:
    is_count = high >= np.iinfo(np.int64).max
    text = f"it must be {low} or more" if is_count else f"it is used as an index from {low} to {high}"
    return (
        text + "".join(f", or {number}" for number in check.also) + f", at {check.place}" * bool(check.place)
    )


def check_status(signature: Signature, results: Mapping[str, np.ndarray]) -> None:
    """Raises if the entry function's result with the role `check` reports a failure."""
    spec = signature.outputs[-1] if signature.outputs else None
    if spec is None or spec.role != Role.CHECK or spec.name not in results:
        return
    if (number := results[spec.name].item()) not in range(len(spec.failures) + 1):
        raise RuntimeFailure(f"the runtime gave {number} for {spec.name}, which is not the number of a check")
    if number:
        failure = spec.failures[int(number) - 1]
        raise InvalidValue(f"{failure.message}, at {failure.place}")
