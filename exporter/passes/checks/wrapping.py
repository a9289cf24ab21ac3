"""Makes int32 sums wrap on a target that leaves their overflow undefined."""

from __future__ import annotations

import functools
from collections.abc import Callable

from exporter import ir
from exporter.ir import DType, Trait, Value

from ..legalize import own_expansion
from ..limits import Limits
from ..rewrite import Rewritten, revisit, rewrite_nodes
from .departures import WRAPPING_SUMS
from .exact_ranges import ExactRanges

_SIGN = int(DType.I32.lowest)
# These add up products or windows, in their expansions.
_EXPANDED = ir.op_names("matmul", "linear", "conv", "conv_transpose", "conv_weight_grad", "avg_pool")


def wrap_sums(graph: ir.Graph, limits: Limits) -> ir.Graph:
    ranges = ExactRanges(graph, limits)
    doubtful = {
        node
        for node in graph.walk()
        if _adds(node)
        and node.output.dtype in (DType.I32, DType.I64)
        and all(0 not in value.shape for value in node.inputs)
        and (node.op.name in _EXPANDED or not ranges.is_proved(node.output))
    }

    def in_int32(_: ir.Node, node: ir.Node) -> Rewritten:
        mark = len(ir.cursor().graph.nodes)
        result = node.op(*(ir.convert(operand, DType.I32) for operand in node.inputs), **node.attrs)
        return ir.convert(revisit(mark, [result], wrapping)[0], node.output.dtype)

    return rewrite_nodes(graph, doubtful, in_int32) if doubtful and WRAPPING_SUMS.applies() else graph


def _adds(node: ir.Node) -> bool:
    is_sum = node.is_a("add", "sub", "neg", "abs", "reduce_sum", "cumsum") or node.op.name in _EXPANDED
    return is_sum or (node.has(Trait.WRITES) and node.attrs["combine"] == "add")


def wrapping(node: ir.Node) -> Rewritten:
    """A rewrite rule: an int32 sum in a form in which nothing overflows."""
    if not _adds(node) or node.output.dtype is not DType.I32:
        return None
    a, b = node.inputs[0], node.inputs[-1]
    if node.is_a("add"):
        return _sum(a, b)
    if node.is_a("sub"):
        return ~_sum(~a, b)
    if node.is_a("neg", "abs"):
        is_lowest = ir.eq(a, _SIGN)
        return ir.select(is_lowest, a, node.op(ir.select(is_lowest, 0, a)))
    if node.op.name in _EXPANDED:
        mark, expansion = len(ir.cursor().graph.nodes), own_expansion(node)
        return None if expansion is None else revisit(mark, ir.as_values(expansion), wrapping)
    if node.has(Trait.WRITES):
        terms = int(b.shape[node.attrs["axis"]]) + 1
        return _by_digits(lambda digit: node.op(digit(a), node.inputs[1], digit(b), **node.attrs), terms)
    terms = int(a.shape[node.attrs["axis"]] if node.is_a("cumsum") else a.numel // node.output.numel)
    return _by_digits(lambda digit: node.op(digit(a), **node.attrs), terms)


def _sum(a: Value, b: Value) -> Value:
    """Operands of opposite signs cannot overflow."""
    return ((a & ~_SIGN) + (b | _SIGN)) ^ (~(a ^ b) & _SIGN)


def _by_digits(add_up: Callable[[Callable[[Value], Value]], Value], terms: int) -> Value:
    """A long sum, from the sums of digits that are too short for that many terms to overflow."""
    width = 31 - terms.bit_length()

    def digit(x: Value, shift: int) -> Value:
        return ir.shift_right(x, shift) & ((1 << width) - 1)

    sums = [
        ir.shift_left(add_up(functools.partial(digit, shift=shift)), shift) for shift in range(0, 32, width)
    ]
    return functools.reduce(_sum, sums)
