"""Interpolation to a new size, and its gradients. Positions are rounded as PyTorch's CPU kernels do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exporter import ir
from exporter.frontend.capture.kernels import RESIZES
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.ir import DType, Size, Value
from exporter.ir.ops.resize import cubic_kernel


@dataclass(frozen=True)
class _Axis:
    index: int
    old: Size
    new: Size
    factor: float | None
    align_corners: bool

    @property
    def follows_sizes(self) -> bool:
        """Whether the scale factor, if there is one, says no more than the sizes do."""
        if not self.factor or self.align_corners:
            return True
        top, bottom = self.factor.as_integer_ratio()
        return self.old * top == self.new * bottom

    @property
    def keeps_size(self) -> bool:
        """Whether the axis is copied. With a scale factor that would move it, dynamic sizes need a guard."""
        return self.old == self.new if self.follows_sizes else ir.sizes.decide("eq", self.old, self.new)

    @property
    def repeats(self) -> bool:
        return (
            self.follows_sizes
            and self.new // self.old * self.old == self.new
            and self.new // self.old in _EXACT
        )

    def step(self, dtype: DType) -> Value:
        if self.align_corners:
            return ir.constant((self.old - 1) * ir.smin(self.new - 1, 1), dtype) / ir.smax(self.new - 1, 1)
        return ir.constant(1 / self.factor, dtype) if self.factor else ir.constant(self.old, dtype) / self.new

    def sources(self, dtype: DType) -> Value:
        places, step = ir.iota(self.new, dtype), self.step(dtype)
        return places * step if self.align_corners else (places + 0.5) * step - 0.5


# The factors whose reciprocal, in float32, times a multiple of the factor never rounds below a whole number.
_EXACT = frozenset(range(1, 41))


def _axes(old: Sequence[Size], new: Sequence[Size], factors: Any, align_corners: bool = False) -> list[_Axis]:
    if any(isinstance(factor, Value) for factor in factors):
        raise ir.Inexpressible("the scale factor must be a fixed number")
    parts = enumerate(zip(old[2:], new, factors, strict=True), 2)
    return [_Axis(index, *sizes, align_corners) for index, sizes in parts][::-1]


def _nearest_places(axis: _Axis, exact: bool, dtype: DType, shortcuts: bool) -> Value:
    """With `shortcuts`, the kernel ignores the scale factor where the size stays or doubles."""
    places = ir.iota(axis.new, dtype) + 0.5 * exact
    found = ir.minimum(ir.convert(ir.convert(places * axis.step(dtype), DType.F32), DType.I64), axis.old - 1)
    if shortcuts and not exact and not axis.follows_sizes:
        for times in (1, 2):
            found = ir.select(
                ir.eq(ir.constant(axis.new), axis.old * times), ir.iota(axis.new) / times, found
            )
    return found


def _takes_vector_kernel(fake: torch.Tensor, size: Sequence[Size]) -> bool:
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(len(size))
    if layout and fake.shape[1] > 3 and fake.is_contiguous(memory_format=layout):
        return True
    return len(size) == 2 and size[0] + size[1] <= 128


def _nearest(exact: bool) -> Callable[..., Value]:
    def lower(x: Value, size: Sequence[Size], *factors: Any, site: Site) -> Value:
        axes = _axes(x.shape, size, factors)
        if all(axis.repeats for axis in axes):
            return ir.resize(x, size, "nearest")
        wide = x.dtype is DType.F64
        matters = wide or not all(axis.follows_sizes for axis in axes)
        vector = matters and _takes_vector_kernel(site.node.all_input_nodes[0].meta["val"], size)
        for axis in axes:
            places = _nearest_places(axis, exact, DType.F64 if wide and not vector else DType.F32, vector)
            x = ir.take(x, places, axis.index)
        return x

    return lower


def _nearest_backward(exact: bool) -> Callable[..., Value]:
    def lower(grad: Value, size: Sequence[Size], shape: Sequence[Size], *factors: Any) -> Value:
        for axis in _axes(shape, size, factors):
            if axis.repeats:
                split = ir.replaced(grad.shape, axis.index, axis.old, axis.new // axis.old)
                grad = ir.reduce_sum(ir.reshape(grad, split), axis.index + 1)
            else:
                zeros = ir.full(ir.replaced(grad.shape, axis.index, axis.old), 0, grad.dtype)
                grad = ir.put(zeros, _nearest_places(axis, exact, DType.F32, True), grad, axis.index, "add")
        return grad

    return lower


# The places and the weights, both [taps, new size], that make each new element. None changes nothing.
Taps = Callable[[_Axis, DType], tuple[Value, Value] | None]


def _linear_taps(axis: _Axis, dtype: DType) -> tuple[Value, Value] | None:
    return None if axis.keeps_size else ir.linear_taps(axis.sources(dtype), axis.old)


def _cubic_taps(axis: _Axis, dtype: DType) -> tuple[Value, Value]:
    source = axis.sources(dtype)
    places = ir.floor(source) + (ir.iota(4, dtype) - 1)[:, None]
    return ir.clamp(ir.convert(places, DType.I64), 0, axis.old - 1), cubic_kernel(ir.abs_(source - places))


def _lanczos_kernel(distance: Value) -> Value:
    angle = distance * math.pi
    lobes = ir.sin(angle) * ir.sin(angle / 3) * 3 / (angle * angle)
    return ir.select(distance < 1e-9, 1, ir.select(distance < 3, lobes, 0))


def _antialiased(kernel: Callable[[Value], Value], radius: int) -> Taps:
    def taps(axis: _Axis, dtype: DType) -> tuple[Value, Value] | None:
        if axis.old == axis.new and axis.follows_sizes:
            return None
        step = axis.step(dtype)
        stretch, centre = ir.maximum(step, 1), (ir.iota(axis.new, dtype) + 0.5) * step
        first = ir.maximum(ir.convert(centre - stretch * radius + 0.5, DType.I64), 0)
        end = ir.minimum(ir.convert(centre + stretch * radius + 0.5, DType.I64), axis.old)
        if axis.align_corners or not axis.factor:
            reach = ir.ceildiv(radius * axis.old, ir.smax(axis.new - axis.align_corners, 1))
        else:
            reach = math.ceil(radius / axis.factor)
        places = first + ir.iota(2 * ir.smax(reach, radius) + 1)[:, None]
        # Spare taps share the last one's weight. A weight of zero would turn an infinity into NaN.
        places = ir.minimum(places, end - 1)
        copies = ir.select(places < end - 1, 1, places.shape[0] + 1 - (end - first))
        weights = kernel(ir.abs_(ir.convert(places, dtype) - centre + 0.5) / stretch) / ir.convert(
            copies, dtype
        )
        total = ir.reduce_sum(weights, 0)
        return places, weights / ir.select(ir.eq(total, 0), 1, total)

    return taps


def spread_taps(grad: Value, axis: int, size: Size, places: Value, weights: Value) -> Value:
    """The gradient of `ir.read_taps` on an axis of that size."""
    weights = ir.reshape(weights, (*weights.shape, *[1] * (grad.rank - axis - 1)))
    zeros = ir.full(ir.replaced(grad.shape, axis, size), 0, grad.dtype)
    return ir.put(zeros, places, ir.unsqueeze(grad, axis) * weights, axis, "add")


def _filtered(taps: Taps) -> Callable[..., Value]:
    def lower(x: Value, size: Sequence[Size], align_corners: bool, *factors: Any) -> Value:
        if not x.dtype.is_float:
            raise ir.Inexpressible(
                "eager's rounding of interpolated integers depends on the CPU; convert to float first"
            )
        axes = _axes(x.shape, size, factors, align_corners)
        if taps not in (_linear_taps, _cubic_taps) and size[1] == 1 and size[0] not in (1, x.shape[2]):
            raise ir.Inexpressible("PyTorch's own antialiasing to a width of 1 gives wrong values")
        if taps is _linear_taps and all(axis.follows_sizes for axis in axes):
            return ir.resize(x, size, "linear", align_corners)
        for axis in axes:
            if (taps is _cubic_taps or not axis.keeps_size) and (found := taps(axis, x.dtype)):
                x = ir.read_taps(x, axis.index, *found)
        return x

    return lower


def _filtered_backward(taps: Taps) -> Callable[..., Value]:
    def lower(grad: Value, size: Sequence[Size], shape: Any, align_corners: bool, *factors: Any) -> Value:
        axes = _axes(shape, size, factors, align_corners)
        if all(axis.keeps_size for axis in axes):
            return grad
        for axis in axes:
            if found := taps(axis, grad.dtype):
                grad = spread_taps(grad, axis.index, axis.old, *found)
        return grad

    return lower


_FILTERS: dict[str, Taps] = {
    "upsample_bicubic2d": _cubic_taps,
    "_upsample_bilinear2d_aa": _antialiased(lambda distance: ir.maximum(1 - distance, 0), 1),
    "_upsample_bicubic2d_aa": _antialiased(lambda distance: cubic_kernel(distance, -0.5), 2),
    "_upsample_lanczos2d_aa": _antialiased(_lanczos_kernel, 3),
}
for _name in RESIZES:
    _forward, _backward = getattr(aten, _name).default, getattr(aten, f"{_name}_backward").default
    if "nearest" in _name:
        rule(_forward)(_nearest("exact" in _name))
        widened(_backward)(_nearest_backward("exact" in _name))
    else:
        widened(_forward)(_filtered(_FILTERS.get(_name, _linear_taps)))
        widened(_backward)(_filtered_backward(_FILTERS.get(_name, _linear_taps)))
