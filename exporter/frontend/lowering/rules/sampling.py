"""Sampling an image or a volume at the points of a grid, and its gradients."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import DType, Size, TensorType, Value

from .interpolation import cubic_kernel

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Nan(enum.Enum):
    """What clipping does with a NaN. Each of PyTorch's kernels has its own way."""

    FIRST = enum.auto()
    LAST = enum.auto()
    OUTSIDE = enum.auto()


def _bring_inside(
    place: Value, size: Size, padding: int, align_corners: bool, nan: _Nan
) -> tuple[Value, Value]:
    """The place that the padding stands for, and its slope. A clipped place has none."""
    slope = ir.constant(1, place.dtype)
    if padding == _REFLECTION:
        low, span = (0.0, ir.smax(size - 1, 1)) if align_corners else (-0.5, size)
        phase = ir.rem(ir.abs_(place - low), 2 * span)
        slope = ir.select(ir.ne(place < low, phase >= span), -slope, slope)
        place = ir.minimum(phase, 2 * span - phase) + low
    if padding != _ZEROS:
        slope = ir.select((place > 0) & (place < size - 1), slope, 0)
        if nan is _Nan.FIRST:
            place = ir.select(place > 0, ir.minimum(place, size - 1), 0)
        elif nan is _Nan.LAST:
            place = ir.select(place < size - 1, ir.maximum(place, 0), size - 1)
        else:
            place = ir.clamp(place, 0, size - 1)
    return place, slope


def _axis_taps(
    unit: Value, size: Size, mode: int, padding: int, align_corners: bool, nan: _Nan
) -> list[Value]:
    """For [batch, 1, points]: the places, weights and the weights' slopes, as [batch, taps, points]."""
    gain = ir.constant(size - align_corners, unit.dtype) * 0.5
    place = (unit + 1) * gain - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        offsets = (ir.iota(4, unit.dtype) - 1)[:, None]
        # Far out, the four places round to one number, so the weights come from the fraction.
        places, ahead = ir.floor(place) + offsets, place - ir.floor(place) - offsets
        gap = ir.abs_(ahead)
        steepness = ir.select(gap < 1, (gap * 3.75 - 4.5) * gap, (gap * -2.25 + 7.5) * gap - 6)
        slopes = ir.select(ahead < 0, -steepness, steepness) * gain
        return [_bring_inside(places, size, padding, align_corners, nan)[0], cubic_kernel(gap), slopes]
    place, slope = _bring_inside(place, size, padding, align_corners, nan)
    if mode == _NEAREST:
        return [ir.round_(place), ir.full_like(place, 1), ir.full_like(place, 0)]
    left, slope = ir.floor(place), ir.broadcast(slope * gain, place.shape)
    share = place - left
    return [ir.concat(pair, 1) for pair in ([left, left + 1], [1 - share, share], [-slope, slope])]


class _Taps:
    """Every element that a point reads. The arrays are [batch, 1 for channels, taps, points]."""

    def __init__(self, x: Value, grid: Value, *options: Any) -> None:
        self._sizes = x.shape[2:]
        points = ir.reshape(grid, (grid.shape[0], 1, ir.product(grid.shape[1:-1]), len(self._sizes)))
        # The grid names the last axis first.
        axes = [_axis_taps(points[..., -1 - at], size, *options) for at, size in enumerate(self._sizes)]
        places, self._weights, self._slopes = zip(*axes, strict=True)
        inside = [(place >= 0) & (place <= size - 1) for place, size in zip(places, self._sizes, strict=True)]
        steps = [
            ir.convert(ir.select(inside[at], place, 0), DType.I64) * ir.product(self._sizes[at + 1 :])
            for at, place in enumerate(places)
        ]
        self.inside, self.weights = self._across(ir.and_, inside), self._across(ir.mul, self._weights)
        self._shape = (*x.shape[:2], *self.inside.shape[2:])
        places_of_one_channel = ir.flatten(self._across(ir.add, steps), 2)
        self.places = ir.broadcast(places_of_one_channel, (*x.shape[:2], places_of_one_channel.shape[2]))

    @staticmethod
    def _across(combine: Any, parts: Sequence[Value]) -> Value:
        def pair(outer: Value, inner: Value) -> Value:
            batch, taps, points = outer.shape
            return ir.reshape(
                combine(outer[:, :, None], inner[:, None]), (batch, taps * inner.shape[1], points)
            )

        return functools.reduce(pair, parts)[:, None]

    def slopes(self, axis: int) -> Value:
        return self._across(ir.mul, [*self._weights[:axis], self._slopes[axis], *self._weights[axis + 1 :]])

    def read(self, x: Value) -> Value:
        return ir.select(self.inside, ir.reshape(ir.gather(ir.flatten(x, 2), self.places, 2), self._shape), 0)


@widened(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Value, grid: Value, *options: Any, out: TensorType) -> Value:
    taps = _Taps(x, grid, *options, _Nan.FIRST if x.rank == 4 else _Nan.LAST)
    weights = taps.weights if x.rank == 4 else ir.select(taps.inside, taps.weights, 0)
    return ir.reshape(ir.reduce_sum(taps.read(x) * weights, 2), out.shape)


@widened(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(grad: Value, x: Value, grid: Value, *options: Any) -> list[Value]:
    taps = _Taps(x, grid, *options[:-1], _Nan.FIRST if x.rank == 4 else _Nan.OUTSIDE)
    grad = ir.flatten(grad, 2)[:, :, None]
    shares = ir.flatten(ir.select(taps.inside, grad * taps.weights, 0), 2)
    for_input = ir.scatter(ir.flatten(ir.full_like(x, 0), 2), taps.places, shares, 2, "add")
    pull = ir.reduce_sum(taps.read(x) * grad, 1, keepdims=True)
    slopes = [taps.slopes(axis) for axis in reversed(range(x.rank - 2))]
    slopes = slopes if x.rank == 4 else [ir.select(taps.inside, slope, 0) for slope in slopes]
    for_grid = [ir.reduce_sum(pull * slope, 2) for slope in slopes]
    return [ir.reshape(for_input, x.shape), ir.reshape(ir.stack(for_grid, -1), grid.shape)]
