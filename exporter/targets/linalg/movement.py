"""Constants, and the operations of the tensor dialect."""

from __future__ import annotations

import itertools
import operator

from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import Node, Shape
from exporter.targets.mlir import RuleTable

from .emitter import Emitter
from .forms import EMPTY

RULES = RuleTable()

RULES["constant"] = lambda e, node, value: e.constant(value)
RULES[EMPTY.name] = lambda e, node, result: e.empty(result.shape, result.dtype)


def _matching_runs(source: Shape, result: Shape) -> tuple[list[list[int]], list[list[int]]]:
    """The two shapes cut into as many runs of axes as can be, such that the runs have equal sizes."""
    theirs = {size: end for end, size in enumerate(itertools.accumulate(result[:-1], operator.mul), 1)}
    cuts = [(0, 0)]
    for end, size in enumerate(itertools.accumulate(source[:-1], operator.mul), 1):
        if theirs.get(size, 0) > cuts[-1][1]:
            cuts.append((end, theirs[size]))
    cuts.append((len(source), len(result)))
    ours, others = (
        [list(range(*pair)) for pair in itertools.pairwise(side)] for side in zip(*cuts, strict=True)
    )
    return ours, others


@RULES("reshape")
def _reshape(e: Emitter, node: Node, x: mlir.Value, shape: Shape) -> mlir.Value:
    """Axes are merged, and then split."""
    builder, source, dtype = e.builder, node.inputs[0].shape, node.output.dtype

    def merged(sizes: Shape, runs: list[list[int]]) -> mlir.Value:
        return builder.tensor(tuple(ir.product(sizes[axis] for axis in run) for run in runs), dtype)

    merges, splits = _matching_runs(source, shape) if source and shape else ([], [])
    if not shape:
        x = e.cast(x, builder.tensor((1,) * len(source), dtype))
    if len(merges) < len(source):
        type = merged(source, merges)
        x = builder.value("tensor.collapse_shape", type, x, reassociation=builder.attribute(merges))
    x = e.cast(x, merged(shape, splits))
    if len(splits) == len(shape):
        return x
    fixed, sizes = e.mixed(shape)
    attributes = {"reassociation": builder.attribute(splits), "static_output_shape": fixed}
    return builder.value("tensor.expand_shape", builder.tensor(shape, dtype), x, *sizes, **attributes)


@RULES("slice")
def _slice(e: Emitter, node: Node, x: mlir.Value, starts: Shape, limits: Shape, steps: Shape) -> mlir.Value:
    fixed, dynamic = zip(*map(e.mixed, (starts, node.output.shape, steps)), strict=True)
    attributes = dict(zip(("static_offsets", "static_sizes", "static_strides"), fixed, strict=True))
    type = e.builder.type_of(node.output)
    return e.segmented("tensor.extract_slice", [type], [[x], *dynamic], **attributes).result


@RULES("put", when=lambda node: node.has(ir.Trait.FILLS_ROW))
def _fill_row(
    e: Emitter, node: Node, x: mlir.Value, index: mlir.Value, row: mlir.Value, **_: ir.Attribute
) -> mlir.Value:
    shape = node.inputs[2].shape
    start = e.clamped(e.element(node.inputs[1], index), node.output.shape[0])
    static_sizes, sizes = e.mixed(shape)
    return e.segmented(
        "tensor.insert_slice",
        [x.type],
        [[e.cast(row, e.builder.type_of(node.inputs[2]))], [x], [start], sizes, []],
        static_offsets=e.builder.integers([mlir.ShapedType.get_dynamic_size(), *[0] * (len(shape) - 1)]),
        static_sizes=static_sizes,
        static_strides=e.builder.integers([1] * len(shape)),
    ).result


@RULES("pad", when=lambda node: not any(node.attrs["interior"]))
def _pad(
    e: Emitter, node: Node, x: mlir.Value, fill: mlir.Value, low: Shape, high: Shape, interior: Shape
) -> mlir.Value:
    output, filler = node.output, e.element(node.inputs[1], fill)
    (static_low, lows), (static_high, highs) = e.mixed(low), e.mixed(high)
    type = e.builder.type_of(output)
    operation = e.segmented(
        "tensor.pad", [type], [[x], lows, highs], 1, static_low=static_low, static_high=static_high
    )
    with e.block(operation.regions[0], [e.index] * output.rank):
        e.builder.operation("tensor.yield", [], [filler])
    return operation.result


@RULES("concat")
def _concat(e: Emitter, node: Node, *parts: mlir.Value, axis: int) -> mlir.Value:
    return e.builder.value(
        "tensor.concat", e.builder.type_of(node.output), *parts, dim=e.builder.integer(axis)
    )
