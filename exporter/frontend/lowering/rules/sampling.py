"""Sampling an image or a volume at the points of a grid, and its gradients."""

from __future__ import annotations

from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Value
from exporter.ir.ops.sampling import Nan, Taps


def _named(mode: int, padding: int, align_corners: bool) -> tuple[str, str, bool]:
    return ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding], align_corners


@widened(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Value, grid: Value, *options: Any) -> Value:
    return ir.grid_sample(x, grid, *_named(*options))


@widened(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(grad: Value, x: Value, grid: Value, *options: Any) -> list[Value]:
    taps = Taps(x, grid, *_named(*options[:-1]), Nan.FIRST if x.rank == 4 else Nan.OUTSIDE)
    grad = ir.flatten(grad, 2)[:, :, None]
    shares = ir.flatten(ir.select(taps.inside, grad * taps.weights, 0), 2)
    for_input = ir.scatter(ir.flatten(ir.full_like(x, 0), 2), taps.places, shares, 2, "add")
    pull = ir.reduce_sum(taps.read(x) * grad, 1, keepdims=True)
    slopes = [taps.slopes(axis) for axis in reversed(range(x.rank - 2))]
    slopes = slopes if x.rank == 4 else [ir.select(taps.inside, slope, 0) for slope in slopes]
    for_grid = [ir.reduce_sum(pull * slope, 2) for slope in slopes]
    return [ir.reshape(for_input, x.shape), ir.reshape(ir.stack(for_grid, -1), grid.shape)]
