"""Rewrites the nodes for which ONNX's own operator promises less than the IR does."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from exporter import ir
from exporter.departures import is_plain
from exporter.ir import DType, Value
from exporter.ir.ops.layers import by_group
from exporter.passes.folding import known_value, splat_of
from exporter.passes.long_sums import BLOCKED_SUMS, blocked_cumsum, blocked_sum
from exporter.passes.patterns import Matcher, Uses, substitute
from exporter.passes.rewrite import Replacement

from .departures import CENTRED_GROUPS, FAR_GRID_POINTS, NAN_IN_SORT, REPEATED_INDICES
from .facts import may_be_nan
from .transformers import without_zeroed_rows

# ONNX Runtime adds one element after another, but keeps a vector of 8 sums along the last axis.
_LONGEST_SUM, _LANES, _LONGEST_CUMSUM = 8192, 8, 256
_SCATTERS_MAXIMUM = 18  # The first opset that can.
# From here on, a point is outside any image, even for the cubic kernel.
_FAR = 8


def make_exact(graph: ir.Graph, opset: int) -> ir.Graph:
    def write(node: ir.Node, uses: Uses) -> Replacement | None:
        axis = node.attrs["axis"]
        if node.attrs["combine"] != "set" or node.has(ir.Trait.WRITES_RUN):
            return None
        if _are_distinct(node.inputs[1], 0 if node.is_a("put") else axis):
            return None
        build = functools.partial(_last_write, axis=axis, by_sorting=opset < _SCATTERS_MAXIMUM)
        return (build, node.inputs) if REPEATED_INDICES.applies() else None

    return substitute(graph, {**_MATCHERS, "put": [write], "scatter": [write]})


def _are_distinct(indices: Value, axis: int) -> bool:
    if ir.sizes.bounds(indices.shape[axis])[1] <= 1:
        return True
    if (known := known_value(indices)) is not None:
        return bool(np.diff(np.sort(known, axis), axis=axis).all())
    node = indices.node
    if node is None:
        return False
    if node.is_a("sort", "top_k"):
        return indices is node.outputs[1] and node.attrs["axis"] == axis
    source = node.inputs[0] if node.inputs else indices
    if node.is_a("broadcast"):
        at = axis - indices.rank + source.rank
        return at >= 0 and source.shape[at] == indices.shape[axis] and _are_distinct(source, at)
    if node.is_a("reshape"):
        return source.rank == 1 and source.shape[0] == indices.shape[axis] and _are_distinct(source, 0)
    if node.is_a("add", "sub") and splat_of(node.inputs[1]) is not None:
        return _are_distinct(source, axis)
    return node.is_a("iota", "nonzero")


def _last_write(x: Value, indices: Value, updates: Value, axis: int, by_sorting: bool) -> Value:
    """Each element reads the last of its updates, as PyTorch's loop leaves it."""
    is_shared = indices.rank < x.rank
    line = 0 if is_shared else axis
    nothing = ir.full(ir.replaced(indices.shape, line, x.shape[axis]), 0, DType.I32)
    if by_sorting:  # Only the last of each run of equal indices adds its number.
        indices, order = ir.sort(indices, line)
        is_last = ir.ne(indices, ir.pad_axis(indices, line, -1, 1, -1))
        numbers, combine = ir.select(is_last, ir.convert(order, DType.I32) + 1, 0), "add"
    else:
        numbers, combine = (
            ir.broadcast(ir.positions(indices.shape, line, DType.I32) + 1, indices.shape),
            "max",
        )
    winners = ir.scatter(nothing, indices, numbers, line, combine)
    places = ir.clamp(winners - 1, 0, ir.smax(updates.shape[axis], 1) - 1)
    updates = ir.resize_axis(updates, axis, ir.smax(updates.shape[axis], 1))
    if is_shared:
        return ir.select(ir.along(winners, axis, x.rank) < 1, x, ir.take(updates, places, axis))
    return ir.select(winners < 1, x, ir.gather(updates, places, axis))


def _first_by_class(classes: Value, axis: int, k: ir.Size) -> Value:
    """The places of the k highest classes, in order. No keys tie, since OpenVINO's TopK is not stable."""
    return ir.top_k(classes * classes.shape[axis] - ir.positions(classes.shape, axis), axis, k)[1]


def _sorted_with_nan(x: Value, axis: int, k: ir.Size, largest: bool) -> list[Value]:
    """The first k among the numbers below infinity, and the first k among the rest, hold the answer."""
    is_ordinary = x < math.inf
    values, ordinary = ir.top_k(ir.select(is_ordinary, x, math.inf), axis, k, largest)
    classes = ir.select(is_ordinary, 0, ir.select(ir.is_nan(x), ir.constant(1 + largest), 2 - largest))
    special = _first_by_class(classes, axis, k)
    parts = [(ordinary, values < math.inf), (special, ir.gather(classes, special, axis) > 0)]
    places, counts = (ir.concat(column, axis) for column in zip(*parts[:: -1 if largest else 1], strict=True))
    places = ir.gather(places, _first_by_class(ir.convert(counts, DType.I64), axis, k), axis)
    return [ir.gather(x, places, axis), places]


def _sort(node: ir.Node, uses: Uses) -> Replacement | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    if not (may_be_nan(x) and NAN_IN_SORT.applies()):
        return None
    largest = node.attrs["descending" if node.is_a("sort") else "largest"]
    return functools.partial(_sorted_with_nan, axis=axis, k=node.outputs[0].shape[axis], largest=largest), (
        x,
    )


def runs_of(axes: tuple[int, ...]) -> list[list[int]]:
    """The runs of neighbouring axes, from the last to the first."""
    groups = itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])
    return [[axis for _, axis in run] for _, run in groups][::-1]


def _long_sum(node: ir.Node, uses: Uses) -> Replacement | None:
    (x,), runs = node.inputs, runs_of(node.attrs["axes"])

    def longest(run: list[int]) -> int:
        return _LONGEST_SUM * (_LANES if run[-1] == x.rank - 1 else 1)

    def is_long(run: list[int]) -> bool:
        size = ir.product(x.shape[axis] for axis in run)
        count = ir.sizes.example(size)
        return (ir.sizes.bounds(size)[1] if count is None else count) > longest(run)

    def build(terms: Value) -> Value:
        for run in runs:
            before, inside, after = (
                terms.shape[: run[0]],
                terms.shape[run[0] : run[-1] + 1],
                terms.shape[run[-1] + 1 :],
            )
            terms = ir.reshape(terms, (*before, ir.product(inside), *after))
            terms = blocked_sum(terms, run[0], longest(run)) if is_long(run) else ir.reduce_sum(terms, run[0])
        count = ir.product(x.shape[axis] for axis in node.attrs["axes"])
        return terms / count if node.is_a("reduce_mean") else terms

    is_needed = x.dtype is DType.F32 and any(map(is_long, runs))
    return (build, (x,)) if is_needed and BLOCKED_SUMS.applies() else None


def _long_cumsum(node: ir.Node, uses: Uses) -> Replacement | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    is_needed = x.dtype is DType.F32 and ir.sizes.bounds(x.shape[axis])[1] > _LONGEST_CUMSUM
    build = functools.partial(blocked_cumsum, axis=axis, longest=_LONGEST_CUMSUM)
    return (build, (x,)) if is_needed and BLOCKED_SUMS.applies() else None


def _group_norm(node: ir.Node, uses: Uses) -> Replacement | None:
    def build(x: Value, *weights: Value) -> Value:
        groups = by_group(x, node.attrs["groups"])
        centred = groups - ir.reduce_mean(groups, 2, keepdims=True)
        return node.op(ir.reshape(centred, x.shape), *weights, **node.attrs)

    return (build, node.inputs) if CENTRED_GROUPS.applies() else None


def _grid_sample(node: ir.Node, uses: Uses) -> Replacement | None:
    mode, padding = node.attrs["mode"], node.attrs["padding"]

    def build(x: Value, grid: Value) -> Value:
        # A finite point can overflow on its way to an element's place.
        spans = [ir.constant(size - node.attrs["align_corners"], grid.dtype) for size in x.shape[:1:-1]]
        is_finite, edge = ir.abs_(grid) * (ir.stack(spans, 0) / 2) < math.inf, -1 if x.rank == 4 else 1
        if padding == "border" and mode != "cubic":
            return node.op(x, ir.clamp(ir.select(ir.is_nan(grid), edge, grid), -1, 1), **node.attrs)
        finite = ir.select(is_finite, grid, edge)
        result = node.op(x, ir.clamp(finite, -_FAR, _FAR) if padding == "zeros" else finite, **node.attrs)
        if padding == "reflection" and mode != "cubic":
            return result
        fill = math.nan if x.rank == 4 and mode != "nearest" else 0
        return ir.select(ir.reduce_min(ir.convert(is_finite, DType.I32), -1)[:, None] > 0, result, fill)

    return (build, node.inputs) if FAR_GRID_POINTS.applies() else None


def _masked_softmax(node: ir.Node, uses: Uses) -> Replacement | None:
    """Without the work-around for `ReduceMax`, only the NaN shows a row of -inf on every engine."""
    if not is_plain() or (weights := without_zeroed_rows(node.output)) is node.output:
        return None
    return lambda weights: ir.select(ir.is_nan(weights), 0, weights), (weights,)


_MATCHERS = ir.OpTable[list[Matcher]](
    select=[_masked_softmax],
    sort=[_sort],
    top_k=[_sort],
    reduce_sum=[_long_sum],
    reduce_mean=[_long_sum],
    cumsum=[_long_cumsum],
    group_norm=[_group_norm],
    grid_sample=[_grid_sample],
)
