"""Checks at run time that integers fit a target which holds them in int32 or in float32."""

from __future__ import annotations

import collections
import functools
import math

from exporter import ir
from exporter.ir import DType, Trait, Value

from ..folding import known_value, splat_of
from ..limits import Limits
from ..rewrite import Rewritten, rewrite_nodes
from .exact_ranges import ExactRanges

_SUMS = ir.op_names("reduce_sum", "cumsum", "matmul", "linear", "conv", "conv_transpose", "conv_weight_grad")
# The low bits of these operations' results depend only on the low bits of their operands.
_MODULAR = _SUMS | ir.op_names("add", "sub", "neg", "mul", "reduce_prod", "shift_left")
_PASS_BITS_ON = ir.op_names("and", "or", "xor", "not", "select", "concat", "pad")
# In floats these take a number apart, which is exact only if the number is below the limit.
_TAKE_APART = ir.op_names("div", "rem", "and", "or", "xor", "not", "convert")
_LOWEST, _HIGHEST = int(DType.I32.lowest), int(DType.I32.highest)
# Terms that are larger than this in all could hide a wrap in the rounding error of their float32 sum.
_LARGEST_ESTIMATED = 2.0**43


def check_overflow(graph: ir.Graph, limits: Limits, target: str) -> ir.Graph:
    """Each integer that the target may get wrong, and that can reach a result, is proved or checked."""
    ranges, in_floats = ExactRanges(graph, limits), limits.holds_integers_as_floats
    if in_floats:
        message = f"an integer reaches 2^24, and {target} holds integers as float32"
        nodes = [node for node in graph.walk() if _may_round(node)]
    else:
        message = f"an int64 result overflows int32, in which {target} computes it"
        whole = _needed_whole(graph, ranges)
        nodes = [node for node in graph.walk() if _may_wrap(node) and node.output in whole]
    doubtful = {node for node in nodes if not _is_known_to_fit(node, ranges, in_floats)}
    choices = _sole_selects(graph, doubtful)
    pending: dict[Value, tuple[Value, ir.Origin]] = {}

    def add_check(old: ir.Node, node: ir.Node) -> Rewritten:
        if old in doubtful:
            result = node.op(*node.inputs, **node.attrs)
            fits = (_fits_float32 if in_floats else _fits_int32)(node, result)
            if old in choices:
                pending[result] = fits, node.origin
            else:
                ir.require(fits, message)
            return result
        condition, *sides = node.inputs
        for side, is_unused in zip(sides, (~condition, condition), strict=True):
            if side in pending:
                fits, ir.cursor().origin = pending.pop(side)
                ir.require(fits | is_unused, message)
        ir.cursor().origin = node.origin
        return node.op(*node.inputs)

    return rewrite_nodes(graph, {*doubtful, *choices.values()}, add_check)


def _accumulates(node: ir.Node) -> bool:
    return node.op.name in _SUMS or (node.has(Trait.WRITES) and node.attrs["combine"] == "add")


def _may_grow(node: ir.Node) -> bool:
    if node.is_a("convert"):
        return node.inputs[0].dtype.is_float
    if node.has(Trait.WRITES):
        return node.attrs["combine"] in ("add", "mul")
    return node.op.name in _MODULAR or node.is_a("avg_pool")


def _may_wrap(node: ir.Node) -> bool:
    return (_may_grow(node) or node.is_a("abs", "div")) and node.output.dtype is DType.I64


def _may_round(node: ir.Node) -> bool:
    return (_may_grow(node) or _takes_apart(node)) and node.output.dtype.is_integer


def _takes_apart(node: ir.Node) -> bool:
    is_widening = node.is_a("convert") and node.output.dtype.bits >= 32
    return node.op.name in _TAKE_APART and node.inputs[0].dtype.is_integer and not is_widening


def _is_known_to_fit(node: ir.Node, ranges: ExactRanges, in_floats: bool) -> bool:
    result = node.output
    if in_floats and _takes_apart(node):
        return all(ranges[operand].within(*ranges.held) for operand in node.inputs)
    if 0 in result.shape or (node.is_a("div") and ranges[node.inputs[1]].excludes(-1)):
        return True
    # Where the analysis has no rule, a small dtype's range says nothing of the total before it wraps.
    has_rule = node.op.elementwise or node.is_a("reduce_sum", "cumsum") or node.has(Trait.WRITES)
    if has_rule and ranges.is_proved(result):
        return True
    known = known_value(result) if result.dtype is DType.I64 else None
    return known is not None and ranges.held.low <= known.min() and known.max() <= ranges.held.high


def _needed_whole(graph: ir.Graph, ranges: ExactRanges) -> set[Value]:
    """The values of which more than the low 32 bits can matter. A hash that is masked may wrap freely."""
    whole = set(graph.outputs)
    for node in reversed(graph.nodes):
        for region in node.regions:
            whole |= _needed_whole(region, ranges)
        needed = node.inputs
        if node.is_a("convert") and node.output.dtype.is_integer and node.inputs[0].dtype is DType.I64:
            needed = ()
        elif node.is_a("and") and (masks := [x for x in node.inputs if _is_mask(x)]):
            needed = tuple(masks)
        elif node.is_a("shift_left") and not ranges[node.inputs[1]].within(0, 31):
            whole.add(node.output)
        elif node.outputs[0] not in whole and (
            node.op.name in _MODULAR or node.op.name in _PASS_BITS_ON or node.has(Trait.VIEW)
        ):
            needed = node.inputs[1:] if node.is_a("shift_left") else ()
        whole.update(needed)
    return whole


def _is_mask(value: Value) -> bool:
    return (number := splat_of(value)) is not None and 0 <= number <= _HIGHEST


def _sole_selects(graph: ir.Graph, nodes: set[ir.Node]) -> dict[ir.Node, ir.Node]:
    """For elementwise nodes that only a `select` uses: that select. What it passes over may overflow."""
    users: dict[Value, list[ir.Node | None]] = collections.defaultdict(list)
    for node in graph.walk() if nodes else ():
        for value in node.inputs:
            users[value].append(node)
    for region in (graph, *(region for node in graph.walk() for region in node.regions)):
        for value in region.outputs:
            users[value].append(None)
    only = {node: found[0] for node in nodes if node.op.elementwise and len(found := users[node.output]) == 1}
    return {node: user for node, user in only.items() if user and user.is_a("select")}


def _as_float(x: Value) -> Value:
    return ir.convert(x, DType.F32)


def _estimate(node: ir.Node, magnitudes: bool = False) -> Value:
    """The node's result in float32, or with `magnitudes` that for its operands' absolute values."""
    operands = [ir.abs_(_as_float(x)) if magnitudes else _as_float(x) for x in node.inputs]
    if node.has(Trait.WRITES):
        operands[1] = node.inputs[1]
    result = node.op(*operands, **node.attrs)
    return result * math.prod(node.attrs["window"]) if node.is_a("avg_pool") else result


def _fits_float32(node: ir.Node, result: Value) -> Value:
    """Rounding is monotonic, so a result that is computed to be below the limit is exact."""
    x = node.inputs[0]
    if node.op.name in _TAKE_APART:
        largest = functools.reduce(ir.maximum, (ir.abs_(_as_float(operand)) for operand in node.inputs))
    elif node.is_a("shift_left"):
        powers = ir.constant([2.0**amount for amount in range(25)], DType.F32)
        largest = _as_float(x) * ir.take(powers, _at_most(node.inputs[1], 24))
    elif node.is_a("reduce_sum"):  # The target adds the terms of each sign apart.
        largest = ir.maximum(*(node.op(ir.maximum(_as_float(x) * sign, 0), **node.attrs) for sign in (1, -1)))
    else:
        largest = _estimate(node, magnitudes=not node.op.elementwise)
    return ir.abs_(largest) < 2.0**24


def _at_most(amount: Value, most: int) -> Value:
    return ir.convert(ir.minimum(amount, most), DType.I32)


def _fits_int32(node: ir.Node, result: Value) -> Value:
    """Holds alike whether int64 is narrowed yet or not, so that folding cannot hide an overflow."""
    a, b = node.inputs[0], node.inputs[-1]
    if node.is_a("convert"):
        return (_as_float(a) >= _LOWEST) & (_as_float(a) < -_LOWEST)
    if node.is_a("neg", "abs"):
        return a > _LOWEST
    if node.is_a("div"):
        return (a > _LOWEST) | ir.ne(b, -1)
    if node.is_a("add"):
        return (a <= _HIGHEST - ir.maximum(b, 0)) & (a >= _LOWEST - ir.minimum(b, 0))
    if node.is_a("sub"):
        return (a <= _HIGHEST + ir.minimum(b, 0)) & (a >= _LOWEST + ir.maximum(b, 0))
    if node.is_a("shift_left"):
        x, amount = ir.convert(a, DType.I32), _at_most(b, 31)
        return ir.eq(ir.shift_right(ir.shift_left(x, amount), amount), x) & ((b < 32) | ir.eq(x, 0))
    if node.is_a("avg_pool"):
        return _estimate(node, magnitudes=True) < 0.999 * _HIGHEST
    # A result that has wrapped is a multiple of 2^32 away from the true one, which floats come close to.
    fits = ir.abs_(_estimate(node) - _as_float(ir.convert(result, DType.I32))) < 2.0**31
    return fits & (_estimate(node, magnitudes=True) < _LARGEST_ESTIMATED) if _accumulates(node) else fits
