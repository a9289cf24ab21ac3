"""Computes in a half type what lowering widened to float32 only in order to round it again."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.departures import ExactnessRule
from exporter.ir import DType, Trait, Value

from . import optimize
from .folding import splat_of
from .rewrite import Rewritten, rewrite

ROUND_ONCE = ExactnessRule(
    "round-once",
    "PyTorch computes each half-precision operator in float32, with float32 constants, and rounds once.",
    "Casts around a sum, and around an operator that takes several nodes or a constant such as 0.1.",
    "half-precision sums, and operators of several nodes, round more often",
)
# Longer chains are approximations of special functions, which half types have too few digits for.
_MOST_ROUNDINGS = 3
_KEEP_THEIR_TYPES = ir.op_names("convert", "bitcast", "custom_call", "recurrence", "quantize", "dequantize")
_NEVER_ROUND = ir.op_names(
    "select", "neg", "abs", "maximum", "minimum", "floor", "ceil", "round", "reduce_max", "reduce_min",
    "max_pool", "max_pool_indices", "argmax", "argmin", "sort", "top_k",
)  # fmt: skip


def has_halves(graph: ir.Graph) -> bool:
    return any(value.dtype.is_half for node in graph.walk() for value in (*node.inputs, *node.outputs))


def compute_in_half(graph: ir.Graph) -> ir.Graph:
    """A widening that the model asks for, as in `x.float().sum().half()`, stays."""
    return optimize(rewrite(graph, _narrow)) if has_halves(graph) else graph


def _narrow(node: ir.Node) -> Rewritten:
    if node.is_a("convert") and node.output.dtype.is_half and node.inputs[0].dtype is DType.F32:
        (wide,), half = node.inputs, node.output.dtype
        if (exact := _rebuilt(wide, half, node.origin, 1, True)) is not None:
            return exact
        loose = _rebuilt(wide, half, node.origin, _MOST_ROUNDINGS, False)
        return None if loose is None or ROUND_ONCE.applies() else loose
    halves = [source.dtype for value in node.inputs if (source := _widened(value)) is not None]
    if not halves or _rounds(node):
        return None
    operands = [_in_half(value, halves[0], True) for value in node.inputs]
    narrowed = [operand for operand in operands if operand is not None]
    if len(narrowed) < len(operands):
        return None
    results = ir.as_values(node.op(*narrowed, **node.attrs))
    return [ir.convert(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def _rounds(node: ir.Node) -> bool:
    is_set = node.has(Trait.WRITES) and node.attrs["combine"] == "set"
    copies = is_set or node.has(Trait.MOVES_DATA) or node.has(Trait.COMPARISON)
    return not (copies or node.op.name in _NEVER_ROUND)


def _widened(value: Value) -> Value | None:
    node = value.made_by("convert")
    return node.inputs[0] if node and value.dtype is DType.F32 and node.inputs[0].dtype.is_half else None


def _in_half(value: Value, half: DType, exactly: bool) -> Value | None:
    """The operand as the half operation takes it, if that needs no computation."""
    if value.dtype is not DType.F32:
        return None if value.dtype.is_float else value
    if (source := _widened(value)) is not None:
        return source if source.dtype is half else None
    if (number := splat_of(value)) is None:
        return None
    with np.errstate(over="ignore"):
        rounded = float(np.array(number, half.numpy))
    is_normal = float(half.finfo.tiny) <= abs(number) <= float(half.finfo.max)
    is_kept = rounded == number or np.isnan(number) or (is_normal and not exactly)
    return ir.full(value.shape, number, half) if is_kept else None


def _rebuilt(value: Value, half: DType, origin: ir.Origin, roundings: int, exactly: bool) -> Value | None:
    """The value in the half type, by at most that many roundings in a row, all within one aten operator."""
    if (known := _in_half(value, half, exactly)) is not None:
        return known
    node = value.node
    if node is None or node.origin.fx_node != origin.fx_node or node.regions or not node.inputs:
        return None
    roundings -= _rounds(node)
    keeps_sum = exactly and node.has(Trait.ACCUMULATES) and _rounds(node)
    if roundings < 0 or keeps_sum or node.op.name in _KEEP_THEIR_TYPES:
        return None
    operands = []
    for operand in node.inputs:
        if (narrowed := _rebuilt(operand, half, origin, roundings, exactly)) is None:
            return None
        operands.append(narrowed)
    return ir.as_values(node.op(*operands, **node.attrs))[node.outputs.index(value)]
