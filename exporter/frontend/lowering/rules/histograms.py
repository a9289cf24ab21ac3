"""Histograms with a fixed number of bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import DType, Size, Value

from .creation import evenly_spaced
from .sorting import bisect


def _limits(x: Value, given: Sequence[Any] | None, margin: float, empty: float) -> tuple[Value, Value]:
    """The outer edges, which `margin` moves apart where they meet. Without data they are 0 and `empty`."""
    if given is None and 0 not in x.shape:
        ir.require(ir.abs_(x) < math.inf, "a histogram without limits meets an infinity or a NaN")
        low, high = ir.reduce_min(x), ir.reduce_max(x)
    else:
        low, high = (ir.as_value(bound, x.dtype) for bound in given or (0, empty))
    return ir.select(ir.eq(low, high), low - margin, low), ir.select(ir.eq(low, high), high + margin, high)


def _totals(places: Value, counted: Value, weights: Any, bins: Size, dtype: DType) -> Value:
    weights = ir.select(counted, ir.as_value(weights, dtype), 0)
    return ir.put(ir.full([bins], 0, dtype), ir.select(counted, places, 0), weights, 0, "add")


@widened(aten.histc.default)
def histc(x: Value, bins: Size, low: Any, high: Any) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise ir.Inexpressible("the histogram's limits must be fixed numbers")
    low, high = _limits(x, None if low == high and 0 not in x.shape else (low, high), 1, 0)
    counted = (x >= low) & (x <= high)
    places = ir.convert(ir.select(counted, (x - low) * bins / (high - low), 0), DType.I64)
    return _totals(ir.minimum(places, bins - 1), counted, 1, bins, DType.I64)


@widened(aten._histogramdd_bin_edges.default)
def bin_edges(x: Value, bins: Sequence[Size], *, range: Any, weight: Any, density: bool) -> list[Value]:
    return [
        evenly_spaced(*_limits(x[..., axis], range and range[2 * axis : 2 * axis + 2], 0.5, 1), count + 1)
        for axis, count in enumerate(bins)
    ]


@widened(aten._histogramdd_from_bin_tensors.default)
def count_between(x: Value, edges: Sequence[Value], *, weight: Value | None, density: bool) -> Value:
    shape = [axis_edges.shape[0] - 1 for axis_edges in edges]
    places, counted, volumes = ir.constant(0, DType.I64), ir.constant(True), ir.constant(1, x.dtype)
    for axis, (axis_edges, count) in enumerate(zip(edges, shape, strict=True)):
        column = x[..., axis]
        places = places * count + ir.minimum(bisect(axis_edges, column, right=True), count) - 1
        counted = counted & (column >= axis_edges[0]) & (column <= axis_edges[-1])
        volumes = volumes * ir.along(axis_edges[1:] - axis_edges[:-1], axis, len(shape))
    totals = _totals(places, counted, 1 if weight is None else weight, ir.product(shape), x.dtype)
    totals = ir.reshape(totals, shape)
    return totals / ir.reduce_sum(totals) / volumes if density else totals


@widened(aten._histogramdd_from_bin_cts.default)
def count_in_bins(x: Value, bins: Sequence[Size], *, range: Any, weight: Any, density: bool) -> Value:
    edges = bin_edges(x, bins, range=range, weight=weight, density=density)
    return count_between(x, edges, weight=weight, density=density)


@widened(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(x: Value, bins: Any, *, range: Any = None, weight: Any, density: bool) -> Any:
    points, weight = ir.flatten(x)[:, None], None if weight is None else ir.flatten(weight)
    if not isinstance(bins, Value):
        (bins,) = bin_edges(points, [bins], range=range, weight=weight, density=density)
    return count_between(points, [bins], weight=weight, density=density), bins
