"""The checks that several rules make where eager raises an error.

An operator whose rule checks values is also listed in `frontend/raising.py`, so that it is never dead code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from exporter import ir
from exporter.ir import DType, Size, Value
from exporter.ir.sizes import at_most, example


def checked_indices(indices: Value, size: Size) -> Value:
    return ir.in_range(indices, 0, size - 1, _out_of_range(size))


def from_end(indices: Value, size: Size) -> Value:
    """Negative indices count from the end."""
    return ir.select(indices < 0, indices + size, indices)


def checked_from_end(indices: Value, size: Size) -> Value:
    return from_end(ir.in_range(indices, -size, size - 1, _out_of_range(size)), size)


def _out_of_range(size: Size) -> str:
    return "an index is out of range" + f" for an axis of size {size}" * (example(size) is not None)


def checked_counts(counts: Value, message: str) -> Value:
    """As int64, and checked not to be negative."""
    return ir.in_range(ir.convert(counts, DType.I64), 0, int(DType.I64.highest), message)


def where_used(x: Value, shape: Sequence[Size]) -> Value:
    """An operand to check. Eager does not look at an operand that is broadcast to an empty shape."""
    return x if at_most(1, ir.product(shape)) else ir.broadcast(x, shape)


def checked_divisor(a: Value, b: Value) -> Value:
    if b.dtype.is_integer:
        shape = ir.broadcast_shapes(a.shape, b.shape)
        ir.require(where_used(ir.ne(b, 0), shape), "an integer is divided by zero")
    return b


def require_elements(x: Value, axes: Iterable[int], least: Size = 1) -> None:
    """Tracing has checked each length already, unless it depends on data."""
    for axis in axes:
        if example(x.shape[axis] - least) is None:
            message = (
                "is empty, so it has no extreme or median" if least == 1 else "has fewer than k elements"
            )
            ir.require(ir.constant(x.shape[axis], DType.I64) >= least, f"the reduced axis {message}")


def with_elements(x: Value, axis: int, least: Size = 1) -> Value:
    """`require_elements`, for an operation that a runtime would refuse on too short an axis."""
    if example(x.shape[axis] - least) is not None:
        return x
    require_elements(x, [axis], least)
    return ir.resize_axis(x, axis, ir.smax(x.shape[axis], least))


def checked_fill(fill: ir.Operand, dtype: DType) -> Value:
    """A number that eager reads out of a tensor, and refuses to wrap into an integer dtype."""
    if isinstance(fill, Value) and dtype.is_integer and (fill.dtype.is_float or fill.dtype.bits > dtype.bits):
        number = ir.convert(fill, fill.dtype.accumulator)
        lowest = -dtype.highest if dtype is DType.U8 and fill.dtype.is_integer else dtype.lowest
        ir.require(
            (number >= lowest) & (number <= dtype.highest), f"the fill value does not fit {dtype.value}"
        )
    return ir.as_value(fill, dtype)
