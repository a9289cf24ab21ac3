"""Gives every operation operands for which it is defined, so that no input makes a module misbehave."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType, Trait, Value
from exporter.ir.sizes import at_most

from ..limits import Limits
from ..ranges import Ranges
from ..rewrite import Rewritten, rewrite_nodes
from .departures import SAFE_OPERANDS


def make_safe(graph: ir.Graph, limits: Limits) -> ir.Graph:
    """Clamps indices and replaces integer divisors, except where their ranges prove that needless."""
    ranges = Ranges(graph, limits.integer_bits)
    unsafe = {node for node in graph.walk() if _is_unsafe(node, ranges)}
    # With checks in the graph, the runtime's own error would hide the one that names the model's line.
    if limits.checks_indices and not any(node.can_fail for node in graph.nodes):
        unsafe = {node for node in unsafe if not node.has(Trait.INDEXED)}

    def repair(old: ir.Node, node: ir.Node) -> Rewritten:
        if node.has(Trait.INDEXED):
            return _clamped(node, *node.inputs)
        return _divided(node, node.inputs[0], node.inputs[1], _may_overflow(old, ranges))

    return rewrite_nodes(graph, unsafe, repair) if unsafe and SAFE_OPERANDS.applies() else graph


def _is_unsafe(node: ir.Node, ranges: Ranges) -> bool:
    if node.has(Trait.INDEXED):
        indices, size = node.inputs[1], node.inputs[0].shape[node.attrs["axis"]]
        return 0 not in indices.shape and (size == 0 or not ranges[indices].within(0, size - 1))
    if node.is_a("div", "rem") and node.output.dtype.is_integer:
        return not ranges[node.inputs[1]].excludes(0) or _may_overflow(node, ranges)
    return False


def _may_overflow(division: ir.Node, ranges: Ranges) -> bool:
    """The lowest integer over -1 traps on x86. int32's lowest counts for int64, which may be narrowed."""
    a, b = division.inputs
    lowest = int(max(a.dtype.lowest, DType.I32.lowest))
    return not (ranges[b].excludes(-1) or at_most(lowest + 1, ranges[a].low))


def _clamped(node: ir.Node, x: Value, indices: Value, *updates: Value) -> Value:
    axis = node.attrs["axis"]
    size = x.shape[axis]
    if size == 0:
        return x if updates else ir.full_like(node.output, 0)
    filled = ir.resize_axis(x, axis, ir.smax(size, 1))
    result = node.op(filled, ir.clamp(indices, 0, filled.shape[axis] - 1), *updates, **node.attrs)
    return ir.slice_axis(result, axis, 0, size) if updates else result


def _divided(node: ir.Node, a: Value, b: Value, may_overflow: bool) -> Value:
    if not may_overflow:
        return node.op(a, ir.select(ir.eq(b, 0), 1, b))
    negates = ir.eq(b, -1)
    result = node.op(a, ir.select(ir.eq(b, 0) | negates, 1, b))
    return ir.select(negates, -ir.select(negates, a, 0), result) if node.is_a("div") else result
