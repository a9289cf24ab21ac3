"""Interpolation of [batch, channels, *spatial] to other spatial sizes."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph import Op, Value
from ..sizes import Shape, Size, smax
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import replaced, require
from .indexing import take
from .reductions import reduce_sum
from .shape import broadcast, constant, convert, iota, reshape, stack, unsqueeze


def read_taps(x: Value, axis: int, places: Value, weights: Value) -> Value:
    """Weighted sums along an axis. `places` and `weights` are [taps, new size]."""
    weights = reshape(weights, (*weights.shape, *[1] * (x.rank - axis - 1)))
    return reduce_sum(take(x, places, axis) * weights, axis)


def linear_taps(source: Value, size: Size) -> tuple[Value, Value]:
    """The two neighbours of each fractional position, and their weights."""
    source = e.maximum(source, 0)
    left = e.minimum(convert(source, DType.I64), size - 1)
    share = e.minimum(source - convert(left, source.dtype), 1)
    return stack([left, e.minimum(left + 1, size - 1)], 0), stack([1 - share, share], 0)


def cubic_kernel(distance: Value, sharpness: float = -0.75) -> Value:
    inner = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    outer = (distance - 1) * (distance - 2) * (distance - 2) * sharpness
    return e.select(distance < 1, inner, e.select(distance >= 2, 0, outer))


def _resize_type(x: TensorType, size: Shape, mode: str, align_corners: bool) -> TensorType:
    require(x.rank == len(size) + 2, "needs one size for each spatial axis")
    require(
        mode == "nearest" or (mode == "linear" and x.dtype.is_float),
        f"the mode {mode!r} is not defined for {x.dtype}",
    )
    return TensorType((*x.shape[:2], *size), x.dtype)


def _expand_resize(x: Value, size: Shape, mode: str, align_corners: bool) -> Value:
    dtype = x.dtype
    for axis in reversed(range(2, x.rank)):
        old, new = x.shape[axis], size[axis - 2]
        if old == new:
            continue
        if mode == "nearest":
            copies = broadcast(unsqueeze(x, axis + 1), replaced(x.shape, axis, old, new // old))
            x = reshape(copies, replaced(x.shape, axis, new))
            continue
        x = convert(x, dtype.accumulator)
        if align_corners:
            source = iota(new, x.dtype) * (constant(old - 1, x.dtype) / smax(new - 1, 1))
        else:
            source = (iota(new, x.dtype) + 0.5) * (constant(old, x.dtype) / new) - 0.5
        x = read_taps(x, axis, *linear_taps(source, old))
    return convert(x, dtype)


RESIZE = Op(
    "resize",
    _resize_type,
    expand=_expand_resize,
    signature="x, *, size, mode, align_corners",
    traits={Trait.COMPOSITE},
    doc="Interpolates to other spatial sizes. The mode `nearest` repeats each element: every new size "
    "is a whole multiple of the old one. `linear` reads (i + 0.5) * old / new - 0.5, or i * (old - "
    "1) / (new - 1) with aligned corners (0 for a new size of 1), clamped to the edges and without "
    "antialiasing.",
)


def resize(x: Value, size: Sequence[Size], mode: str, align_corners: bool = False) -> Value:
    return RESIZE(x, size=tuple(size), mode=mode, align_corners=align_corners)
