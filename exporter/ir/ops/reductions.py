"""Reductions, scans and sorting. NaN is greater than every number, and it wins a minimum too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..graph import Attribute, Op, Operand, Value
from ..sizes import Size, bounds, product, smin
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import axis_of, replaced, require
from .shape import convert, pad_axis, positions, reshape, slice_axis

Axes = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> tuple[int, ...]:
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return tuple(sorted({axis_of(axis, x.rank) for axis in listed}))


def _reduced_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    require(x.dtype is not DType.BOOL, "is not defined for bool")
    return TensorType(tuple(size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)


def _reduction(
    name: str,
    meaning: Callable[..., np.ndarray],
    expand: Callable[..., Value] | None = None,
    *,
    doc: str,
    traits: Collection[Trait] = (),
    combine: str = "",
) -> Callable[..., Value]:
    traits = {Trait.REDUCTION, *traits}
    op = Op(
        name, _reduced_type, meaning, expand, signature="x, *, axes", traits=traits, combine=combine, doc=doc
    )

    def reduce(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
        chosen = _axes(x, axes)
        result = op(x, axes=chosen) if chosen else x
        if keepdims:
            return reshape(result, [1 if axis in chosen else size for axis, size in enumerate(x.shape)])
        return result

    return reduce


def _sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.sum(axes, dtype=np.float64 if x.dtype.kind == "f" else None)


def _expand_mean(x: Value, axes: tuple[int, ...]) -> Value:
    total = reduce_sum(convert(x, x.dtype.accumulator), axes)
    return convert(total / product(x.shape[axis] for axis in axes), x.dtype)


reduce_sum = _reduction(
    "reduce_sum",
    _sum,
    traits={Trait.ACCUMULATES},
    combine="add",
    doc="The sum over the axes. An empty sum is 0.",
)
reduce_prod = _reduction(
    "reduce_prod",
    lambda x, axes: x.prod(axes),
    traits={Trait.ACCUMULATES},
    combine="mul",
    doc="The product over the axes. An empty product is 1.",
)
reduce_max = _reduction(
    "reduce_max",
    lambda x, axes: x.max(axes, initial=DType.of(x.dtype).lowest),
    combine="max",
    doc="The maximum over the axes. NaN wins, and an empty maximum is the dtype's lowest value.",
)
reduce_min = _reduction(
    "reduce_min",
    lambda x, axes: x.min(axes, initial=DType.of(x.dtype).highest),
    combine="min",
    doc="The minimum over the axes. NaN wins, and an empty minimum is the dtype's highest value.",
)
reduce_mean = _reduction(
    "reduce_mean",
    lambda x, axes: _sum(x, axes) / product(x.shape[axis] for axis in axes),
    _expand_mean,
    traits={Trait.ACCUMULATES, Trait.COMPOSITE},
    doc="The mean over the axes. An empty mean is NaN.",
)


def reduce_any(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce_max(convert(convert(x, DType.BOOL), DType.I32), axes, keepdims) > 0


def reduce_all(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return ~reduce_any(~convert(x, DType.BOOL), axes, keepdims)


def _arg_extreme(
    name: str, meaning: Callable[..., np.ndarray], extreme: Callable[..., Value], *, combine: str, doc: str
) -> Callable[..., Value]:
    def expand(x: Value, axis: int) -> Value:
        wins = e.eq(x, extreme(x, axis, keepdims=True))
        wins = wins | e.is_nan(x) if x.dtype.is_float else wins
        return reduce_min(e.select(wins, positions(x.shape, axis), x.shape[axis]), axis)

    op = Op(
        name,
        lambda x, axis: TensorType(_reduced_type(x, (axis,)).shape, DType.I64),
        meaning,
        expand,
        signature="x, *, axis",
        traits={Trait.INT64_RESULT},
        combine=combine,
        doc=doc,
    )
    return lambda x, axis: op(x, axis=axis_of(axis, x.rank))


argmax = _arg_extreme(
    "argmax",
    np.argmax,
    reduce_max,
    combine="max",
    doc="The position of the first maximum, or of the first NaN. The axis is not empty.",
)
argmin = _arg_extreme(
    "argmin",
    np.argmin,
    reduce_min,
    combine="min",
    doc="The position of the first minimum, or of the first NaN. The axis is not empty.",
)


def prefix_scan(
    combine: Callable[..., Sequence[Value]], values: Sequence[Value], identities: Sequence[Operand], axis: int
) -> list[Value]:
    """An inclusive scan in log-many steps. `combine` takes the earlier values, then the later ones."""
    length = values[0].shape[axis]
    longest = min(bounds(length)[1], 2**31)
    shift = 1
    while shift < longest:
        # Past a short length, shifting by the length itself has the same effect and pads less.
        earlier = [
            slice_axis(pad_axis(value, axis, smin(shift, length), 0, identity), axis, 0, length)
            for value, identity in zip(values, identities, strict=True)
        ]
        values = combine(*earlier, *values)
        shift *= 2
    return list(values)


def _expand_cumsum(x: Value, axis: int) -> Value:
    (total,) = prefix_scan(lambda a, b: [a + b], [convert(x, x.dtype.accumulator)], [0], axis)
    return convert(total, x.dtype)


def _cumsum(x: np.ndarray, axis: int) -> np.ndarray:
    return x.cumsum(axis, dtype=np.float64 if x.dtype.kind == "f" else None)


def _numeric(x: TensorType, **_: Attribute) -> TensorType:
    require(x.dtype is not DType.BOOL, "is not defined for bool")
    return x


CUMSUM = Op(
    "cumsum",
    _numeric,
    _cumsum,
    _expand_cumsum,
    signature="x, *, axis",
    traits={Trait.ACCUMULATES},
    doc="The inclusive running sum along the axis.",
)


def cumsum(x: Value, axis: int) -> Value:
    return CUMSUM(x, axis=axis_of(axis, x.rank))


def _sort(x: np.ndarray, axis: int, descending: bool) -> tuple[np.ndarray, np.ndarray]:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    return np.take_along_axis(x, order, axis), order


def _top_k_type(x: TensorType, axis: int, k: Size, largest: bool) -> tuple[TensorType, TensorType]:
    shape = replaced(_numeric(x).shape, axis, k)
    return TensorType(shape, x.dtype), TensorType(shape, DType.I64)


def _expand_top_k(x: Value, axis: int, k: Size, largest: bool) -> list[Value]:
    return [slice_axis(part, axis, 0, k) for part in sort(x, axis, largest)]


SORT = Op(
    "sort",
    lambda x, axis, descending: (_numeric(x), TensorType(x.shape, DType.I64)),
    _sort,
    signature="x, *, axis, descending",
    traits={Trait.INT64_RESULT},
    doc="The sorted values and their indices. Stable in both directions; NaN is the greatest, and -0.0 "
    "equals 0.0.",
)
TOP_K = Op(
    "top_k",
    _top_k_type,
    expand=_expand_top_k,
    signature="x, *, axis, k, largest",
    traits={Trait.COMPOSITE, Trait.INT64_RESULT},
    doc="The first k values and indices that `sort` gives.",
)


def sort(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    return SORT(x, axis=axis_of(axis, x.rank), descending=descending)


def top_k(x: Value, axis: int, k: Size, largest: bool = True) -> tuple[Value, Value]:
    return TOP_K(x, axis=axis_of(axis, x.rank), k=k, largest=largest)
