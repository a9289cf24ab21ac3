"""Sampling an image or a volume at the points of a grid."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence

from ..graph import Attribute, Op, Value
from ..sizes import Size, product, smax
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import same_dtype
from .indexing import gather
from .reductions import reduce_sum
from .resize import cubic_kernel
from .shape import broadcast, concat, constant, convert, flatten, full_like, iota, reshape


class Nan(enum.Enum):
    """What clipping does with a NaN. Each of PyTorch's kernels has its own way."""

    FIRST = enum.auto()
    LAST = enum.auto()
    OUTSIDE = enum.auto()


def _bring_inside(
    place: Value, size: Size, padding: str, align_corners: bool, nan: Nan
) -> tuple[Value, Value]:
    """The place that the padding stands for, and its slope. A clipped place has none."""
    slope = constant(1, place.dtype)
    if padding == "reflection":
        low, span = (0.0, smax(size - 1, 1)) if align_corners else (-0.5, size)
        phase = e.rem(e.abs_(place - low), 2 * span)
        slope = e.select(e.ne(place < low, phase >= span), -slope, slope)
        place = e.minimum(phase, 2 * span - phase) + low
    if padding != "zeros":
        slope = e.select((place > 0) & (place < size - 1), slope, 0)
        if nan is Nan.FIRST:
            place = e.select(place > 0, e.minimum(place, size - 1), 0)
        elif nan is Nan.LAST:
            place = e.select(place < size - 1, e.maximum(place, 0), size - 1)
        else:
            place = e.clamp(place, 0, size - 1)
    return place, slope


def _axis_taps(
    unit: Value, size: Size, mode: str, padding: str, align_corners: bool, nan: Nan
) -> list[Value]:
    """For [batch, 1, points]: the places, weights and the weights' slopes, as [batch, taps, points]."""
    gain = constant(size - align_corners, unit.dtype) * 0.5
    place = (unit + 1) * gain - (0 if align_corners else 0.5)
    if mode == "cubic":
        offsets = (iota(4, unit.dtype) - 1)[:, None]
        # Far out, the four places round to one number, so the weights come from the fraction.
        places, ahead = e.floor(place) + offsets, place - e.floor(place) - offsets
        gap = e.abs_(ahead)
        steepness = e.select(gap < 1, (gap * 3.75 - 4.5) * gap, (gap * -2.25 + 7.5) * gap - 6)
        slopes = e.select(ahead < 0, -steepness, steepness) * gain
        return [_bring_inside(places, size, padding, align_corners, nan)[0], cubic_kernel(gap), slopes]
    place, slope = _bring_inside(place, size, padding, align_corners, nan)
    if mode == "nearest":
        return [e.round_(place), full_like(place, 1), full_like(place, 0)]
    left, slope = e.floor(place), broadcast(slope * gain, place.shape)
    share = place - left
    return [concat(pair, 1) for pair in ([left, left + 1], [1 - share, share], [-slope, slope])]


class Taps:
    """Every element that a point reads. The arrays are [batch, 1 for channels, taps, points]."""

    def __init__(self, x: Value, grid: Value, *options: Attribute) -> None:
        self._sizes = x.shape[2:]
        points = reshape(grid, (grid.shape[0], 1, product(grid.shape[1:-1]), len(self._sizes)))
        # The grid names the last axis first.
        axes = [_axis_taps(points[..., -1 - at], size, *options) for at, size in enumerate(self._sizes)]
        places, self._weights, self._slopes = zip(*axes, strict=True)
        inside = [(place >= 0) & (place <= size - 1) for place, size in zip(places, self._sizes, strict=True)]
        steps = [
            convert(e.select(inside[at], place, 0), DType.I64) * product(self._sizes[at + 1 :])
            for at, place in enumerate(places)
        ]
        self.inside, self.weights = self._across(e.and_, inside), self._across(e.mul, self._weights)
        self._shape = (*x.shape[:2], *self.inside.shape[2:])
        places_of_one_channel = flatten(self._across(e.add, steps), 2)
        self.places = broadcast(places_of_one_channel, (*x.shape[:2], places_of_one_channel.shape[2]))

    @staticmethod
    def _across(combine: Callable[[Value, Value], Value], parts: Sequence[Value]) -> Value:
        def pair(outer: Value, inner: Value) -> Value:
            batch, taps, points = outer.shape
            return reshape(combine(outer[:, :, None], inner[:, None]), (batch, taps * inner.shape[1], points))

        return functools.reduce(pair, parts)[:, None]

    def slopes(self, axis: int) -> Value:
        return self._across(e.mul, [*self._weights[:axis], self._slopes[axis], *self._weights[axis + 1 :]])

    def read(self, x: Value) -> Value:
        return e.select(self.inside, reshape(gather(flatten(x, 2), self.places, 2), self._shape), 0)


def _sampled_type(x: TensorType, grid: TensorType, **_: Attribute) -> TensorType:
    same_dtype(x, grid)
    return TensorType((*x.shape[:2], *grid.shape[1:-1]), x.dtype)


def _expand(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    wide, points = (convert(operand, x.dtype.accumulator) for operand in (x, grid))
    taps = Taps(wide, points, mode, padding, align_corners, Nan.FIRST if x.rank == 4 else Nan.LAST)
    weights = taps.weights if x.rank == 4 else e.select(taps.inside, taps.weights, 0)
    return convert(
        reshape(reduce_sum(taps.read(wide) * weights, 2), (*x.shape[:2], *grid.shape[1:-1])), x.dtype
    )


GRID_SAMPLE = Op(
    "grid_sample",
    _sampled_type,
    expand=_expand,
    signature="x, grid, *, mode, padding, align_corners",
    traits={Trait.COMPOSITE, Trait.SHORTHAND},
    doc="Reads [batch, channels, *spatial] at the points of [batch, *points, axes], whose coordinates run "
    "from -1 to 1 and name the last axis first. The mode is `linear`, `nearest` or `cubic`, and the padding "
    "is `zeros`, `border` or `reflection`.",
)


def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    return GRID_SAMPLE(x, grid, mode=mode, padding=padding, align_corners=align_corners)
