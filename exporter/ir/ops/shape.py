"""Constants, and operations that move elements without computing on them."""

from __future__ import annotations

import builtins
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import IRError
from ..graph import Op, Operand, Value
from ..sizes import Shape, Size, SymSize, ceildiv, example, product, require_equal, smax, smin
from ..traits import Trait
from ..types import DType, TensorType
from .checks import axis_of, replaced, require, same_dtype, same_shape

CONSTANT = Op(
    "constant",
    lambda value: TensorType(value.shape, DType.of(value.dtype)),
    lambda value: value,
    signature="*, value",
    traits={Trait.SOURCE},
    doc="The elements of a NumPy array.",
)
SIZE = Op(
    "size",
    lambda size: TensorType((), DType.I64),
    lambda size: np.int64(size),
    signature="*, size",
    traits={Trait.SOURCE, Trait.INT64_RESULT},
    doc="A symbolic size as an int64 scalar.",
)
IOTA = Op(
    "iota",
    lambda length, dtype: TensorType((length,), dtype),
    lambda length, dtype: np.arange(length).astype(dtype.numpy),
    signature="*, length, dtype",
    traits={Trait.SOURCE},
    doc="The vector 0, 1, ..., length - 1.",
)


def _convert(x: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype.is_integer and DType.of(x.dtype).is_float:
        x = x.astype(np.float64).astype(np.int64)
    if dtype is DType.F8E4M3:
        x = np.clip(x.astype(np.float32), -(largest := float(dtype.finfo.max)), largest)
    return x.astype(dtype.numpy)


def _bitcast_type(x: TensorType, dtype: DType) -> TensorType:
    require(
        x.dtype.bits == dtype.bits and DType.BOOL not in (x.dtype, dtype),
        "the dtypes must have equal widths, and neither may be bool",
    )
    return TensorType(x.shape, dtype)


CONVERT = Op(
    "convert",
    lambda x, dtype: TensorType(x.shape, dtype),
    _convert,
    signature="x, *, dtype",
    traits={Trait.ELEMENTWISE},
    doc="x in another dtype. Floats truncate towards zero (NaN and overflow are unspecified), integers "
    "wrap, float8_e4m3fn saturates, and bool is `x != 0`.",
)
BITCAST = Op(
    "bitcast",
    _bitcast_type,
    lambda x, dtype: x.view(dtype.numpy),
    signature="x, *, dtype",
    traits={Trait.ELEMENTWISE},
    doc="The same bits, read as another dtype of equal width.",
)


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else CONVERT(x, dtype=dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else BITCAST(x, dtype=dtype)


def constant(value: ArrayLike | SymSize, dtype: DType | None = None) -> Value:
    """A number, an array or a size as a value. Integers wrap, and floats overflow to infinity."""
    if isinstance(value, SymSize):
        return convert(SIZE(size=value), dtype or DType.I64)
    array = np.asarray(value)
    if dtype is not None:
        with np.errstate(all="ignore"):
            array = array.astype(dtype.numpy, copy=False)
    return CONSTANT(value=array)


def as_value(item: Operand, dtype: DType) -> Value:
    """A value, a number or a size, in that dtype."""
    return convert(item, dtype) if isinstance(item, Value) else constant(item, dtype)


def full(shape: Sequence[Size], fill: Operand, dtype: DType) -> Value:
    return broadcast(as_value(fill, dtype), shape)


def full_like(x: Value, fill: Operand) -> Value:
    return full(x.shape, fill, x.dtype)


def iota(length: Size, dtype: DType = DType.I64) -> Value:
    return IOTA(length=length, dtype=dtype)


def positions(shape: Sequence[Size], axis: int, dtype: DType = DType.I64) -> Value:
    """The index along one axis, shaped to broadcast against `shape`."""
    return along(iota(shape[axis], dtype), axis, len(shape))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis of that rank."""
    return reshape(vector, replaced((1,) * rank, axis_of(axis, rank), vector.shape[0]))


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    require_equal(x.numel, product(shape))
    return TensorType(shape, x.dtype)


RESHAPE = Op(
    "reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    signature="x, *, shape",
    traits={Trait.VIEW, Trait.MOVES_DATA},
    doc="The same elements in row-major order, in another shape.",
)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Row-major. One size may be -1; a 0 is an empty axis."""
    shape = tuple(shape)
    if -1 in shape:
        axis = shape.index(-1)
        shape = replaced(shape, axis, x.numel // product(replaced(shape, axis)))
    return x if shape == x.shape else RESHAPE(x, shape=shape)


def unsqueeze(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axis: int) -> Value:
    return reshape(x, replaced(x.shape, axis_of(axis, x.rank)))


def flatten(x: Value, first: int = 0) -> Value:
    """Merge the axes from `first` on into one."""
    return reshape(x, (*x.shape[:first], product(x.shape[first:])))


def _transpose_type(x: TensorType, permutation: tuple[int, ...]) -> TensorType:
    require(sorted(permutation) == list(range(x.rank)), f"{permutation} is not a permutation of the axes")
    return TensorType(tuple(x.shape[axis] for axis in permutation), x.dtype)


TRANSPOSE = Op(
    "transpose",
    _transpose_type,
    lambda x, permutation: x.transpose(permutation),
    signature="x, *, permutation",
    traits={Trait.VIEW, Trait.MOVES_DATA},
    doc="Axis i of the result is axis `permutation[i]` of x.",
)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    order = tuple(axis_of(axis, x.rank) for axis in permutation)
    return x if order == tuple(range(x.rank)) else TRANSPOSE(x, permutation=order)


def swap_axes(x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(source))
    return transpose(x, order)


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    require(x.rank <= len(shape), f"cannot broadcast to {shape}, which has a lower rank")
    for have, want in zip(reversed(x.shape), reversed(shape), strict=False):
        if have != 1:
            require_equal(have, want)
    return TensorType(shape, x.dtype)


BROADCAST = Op(
    "broadcast",
    _broadcast_type,
    lambda x, shape: np.broadcast_to(x, shape),
    signature="x, *, shape",
    traits={Trait.VIEW, Trait.MOVES_DATA},
    doc="Repeats x to fill the shape. Axes line up from the right, as in NumPy. Only an axis whose size"
    " is the integer 1 grows.",
)


def _is_guarded_one(size: Size, other: Size) -> bool:
    return isinstance(size, SymSize) and size != other and example(size) == 1 and example(other) != 1


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    wanted = shape[len(shape) - x.rank :]
    x = reshape(x, [1 if _is_guarded_one(a, b) else a for a, b in zip(x.shape, wanted, strict=False)])
    return BROADCAST(x, shape=shape)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1 and (result[axis] == 1 or _is_guarded_one(result[axis], size)):
                result[axis] = size
    return tuple(result)


def _slice_type(x: TensorType, starts: Shape, limits: Shape, steps: tuple[int, ...]) -> TensorType:
    shape = []
    for size, start, limit, step in zip(x.shape, starts, limits, steps, strict=True):
        require(step > 0, "steps must be positive")
        if isinstance(size, int) and isinstance(start, int) and isinstance(limit, int):
            require(0 <= start <= limit <= size, f"{start}:{limit} is outside {size}")
        shape.append(ceildiv(limit - start, step))
    return TensorType(tuple(shape), x.dtype)


SLICE = Op(
    "slice",
    _slice_type,
    lambda x, starts, limits, steps: x[tuple(map(builtins.slice, starts, limits, steps))],
    signature="x, *, starts, limits, steps",
    traits={Trait.VIEW, Trait.MOVES_DATA},
    doc="`start:limit:step` on every axis, where 0 <= start <= limit <= size and the step is positive.",
)


def slice_(x: Value, starts: Sequence[Size], limits: Sequence[Size], steps: Sequence[int] = ()) -> Value:
    starts, limits, steps = tuple(starts), tuple(limits), tuple(steps) or (1,) * x.rank
    if limits == x.shape and starts == (0,) * x.rank and steps == (1,) * x.rank:
        return x
    return SLICE(x, starts=starts, limits=limits, steps=steps)


def slice_axis(x: Value, axis: int, start: Size, limit: Size, step: int = 1) -> Value:
    axis = axis_of(axis, x.rank)
    steps = [step if other == axis else 1 for other in range(x.rank)]
    return slice_(x, replaced((0,) * x.rank, axis, start), replaced(x.shape, axis, limit), steps)


def clamp_slice(size: Size, start: Size | None, stop: Size | None) -> tuple[Size, Size]:
    """Python's reading of `start:stop` on an axis of that size."""

    def place(index: Size) -> Size:
        if isinstance(index, int) and index >= 2**62:
            return size
        return smax(index + size, 0) if index < 0 else smin(index, size)

    first = 0 if start is None else place(start)
    return first, size if stop is None else smax(place(stop), first)


def subscript(x: Value, key: object) -> Value:
    """NumPy's basic indexing: integers, slices with positive steps, None and one Ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    at = next(index for index, item in enumerate(items) if item is Ellipsis)
    items[at : at + 1] = [builtins.slice(None)] * (x.rank + 1 - sum(item is not None for item in items))
    ranges: list[tuple[Size, Size, int]] = []
    shape: list[Size] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, builtins.slice):
            start, limit = clamp_slice(x.shape[len(ranges)], item.start, item.stop)
            ranges.append((start, limit, item.step or 1))
            shape.append(ceildiv(limit - start, item.step or 1))
        elif isinstance(item, (int, SymSize)):
            start = item + x.shape[len(ranges)] if item < 0 else item
            ranges.append((start, start + 1, 1))
        else:
            raise IRError(f"cannot subscript with {item!r}")
    return reshape(slice_(x, *zip(*ranges, strict=True)) if ranges else x, shape)


def _pad_type(
    x: TensorType, fill: TensorType, low: Shape, high: Shape, interior: tuple[int, ...]
) -> TensorType:
    same_dtype(x, fill)
    require(fill.rank == 0, "the fill must be a scalar")
    require(
        all(not isinstance(amount, int) or amount >= 0 for amount in low + high + interior),
        "negative padding",
    )
    parts = zip(x.shape, low, high, interior, strict=True)
    return TensorType(tuple(a + size + smax(size - 1, 0) * gap + b for size, a, b, gap in parts), x.dtype)


def _pad(
    x: np.ndarray, fill: np.ndarray, low: tuple[int, ...], high: tuple[int, ...], interior: tuple[int, ...]
) -> np.ndarray:
    parts = list(zip(x.shape, low, high, interior, strict=True))
    result = np.full([a + size + max(size - 1, 0) * gap + b for size, a, b, gap in parts], fill, x.dtype)
    result[tuple(builtins.slice(a, a + size * (gap + 1), gap + 1) for size, a, _, gap in parts)] = x
    return result


def _expand_interior(
    x: Value, fill: Value, low: Shape, high: Shape, interior: tuple[int, ...]
) -> Value | None:
    if not any(interior):
        return None
    for axis, gap in enumerate(interior):
        if gap:
            size = x.shape[axis]
            spaced = pad_axis(unsqueeze(x, axis + 1), axis + 1, 0, gap, fill)
            spaced = reshape(spaced, replaced(x.shape, axis, size * (gap + 1)))
            x = slice_axis(spaced, axis, 0, smax(size * (gap + 1) - gap, 0))
    return pad(x, low, high, fill)


PAD = Op(
    "pad",
    _pad_type,
    _pad,
    _expand_interior,
    signature="x, fill, *, low, high, interior",
    traits={Trait.MOVES_DATA},
    doc="Adds copies of the scalar fill before, after and between the elements of each axis. No amount "
    "is negative.",
)


def pad(
    x: Value, low: Sequence[Size], high: Sequence[Size], fill: Operand = 0, interior: Sequence[int] = ()
) -> Value:
    """Negative amounts crop."""
    none = (0,) * x.rank
    before, after = tuple(smax(amount, 0) for amount in low), tuple(smax(amount, 0) for amount in high)
    if (before, after, tuple(interior) or none) != (none, none, none):
        x = PAD(x, as_value(fill, x.dtype), low=before, high=after, interior=tuple(interior) or none)
    starts = [kept - asked for kept, asked in zip(before, low, strict=True)]
    limits = [size + asked - kept for size, kept, asked in zip(x.shape, after, high, strict=True)]
    return slice_(x, starts, limits)


def pad_axis(x: Value, axis: int, low: Size, high: Size, fill: Operand = 0, interior: int = 0) -> Value:
    axis, none = axis_of(axis, x.rank), (0,) * x.rank
    gaps = [interior if other == axis else 0 for other in range(x.rank)]
    return pad(x, replaced(none, axis, low), replaced(none, axis, high), fill, gaps)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    same_dtype(*parts)
    for part in parts[1:]:
        same_shape(replaced(parts[0].shape, axis), replaced(part.shape, axis))
    return TensorType(replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)


CONCAT = Op(
    "concat",
    _concat_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    signature="*parts, axis",
    traits={Trait.MOVES_DATA},
    doc="Joins the parts along the axis.",
)
REVERSE = Op(
    "reverse",
    lambda x, axes: x,
    lambda x, axes: np.flip(x, axes),
    signature="x, *, axes",
    traits={Trait.VIEW, Trait.MOVES_DATA},
    doc="Reverses the order of the elements along the axes.",
)


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = axis_of(axis, parts[0].rank)
    kept = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
    return kept[0] if len(kept) == 1 else CONCAT(*kept, axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def reverse(x: Value, axes: Sequence[int]) -> Value:
    long_axes = tuple(sorted(axis_of(axis, x.rank) for axis in axes if x.shape[axis] not in (0, 1)))
    return REVERSE(x, axes=long_axes) if long_axes else x
