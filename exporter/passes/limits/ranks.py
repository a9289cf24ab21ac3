"""Computes at ranks that a target has.

Each node is rewritten alone, between reshapes. Those meet and cancel afterwards, in `join_reshapes`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from exporter import ir
from exporter.ir import Trait, Value

from ..common_subexpressions import merge_common_subexpressions
from ..dead_code import remove_dead_code
from ..rewrite import Rewritten, rewrite
from .declaration import Limits


def ranks_fit(node: ir.Node, limits: Limits) -> bool:
    if node.is_a("reshape", "constant"):
        return True
    operands = node.inputs[:1] if node.is_a("pad") else node.inputs
    return all(limits.allows_rank(value.rank) for value in (*operands, *node.outputs))


def join_reshapes(graph: ir.Graph) -> ir.Graph:
    def join(node: ir.Node) -> Rewritten:
        source = node.inputs[0].node if node.is_a("reshape") else None
        if source and source.is_a("constant"):
            return ir.constant(source.attrs["value"].reshape(node.output.shape))
        return ir.reshape(source.inputs[0], node.output.shape) if source and source.op is node.op else None

    return remove_dead_code(merge_common_subexpressions(rewrite(graph, join)))


def at_other_ranks(node: ir.Node) -> Rewritten:
    """A rewrite rule: the node at ranks from 1 to 4. None leaves it to its expansion."""
    name = node.op.name
    if node.op.elementwise:
        results = node.op(*map(ir.flatten, node.inputs), **node.attrs)
    elif node.has(Trait.REDUCTION):
        results = _reduce(node, node.inputs[0], **node.attrs)
    elif name in _RULES:
        results = _RULES[name](node, *node.inputs, **node.attrs)
    elif "axis" in node.attrs:
        results = _along_axis(node, node.attrs["axis"])
    else:
        return None
    return [ir.reshape(new, old.shape) for new, old in zip(ir.as_values(results), node.outputs, strict=True)]


def _around(x: Value, axis: int) -> Value:
    """All that is before the axis, the axis, and all that is after it."""
    return ir.reshape(x, (ir.product(x.shape[:axis]), x.shape[axis], ir.product(x.shape[axis + 1 :])))


def _along_axis(node: ir.Node, axis: int) -> Rewritten:
    operands = [
        ir.flatten(operand) if place == 1 and node.is_a("take", "put") else _around(operand, axis)
        for place, operand in enumerate(node.inputs)
    ]
    return node.op(*operands, **{**node.attrs, "axis": 1})


def _axis_by_axis(x: Value, change: Callable[[Value, int], Value]) -> Value:
    """`change` gets the tensor `_around` each axis in turn, and that axis."""
    for axis in range(x.rank):
        changed = change(_around(x, axis), axis)
        x = ir.reshape(changed, ir.replaced(x.shape, axis, changed.shape[1]))
    return x


def _broadcast(node: ir.Node, x: Value, shape: ir.Shape) -> Value:
    if x.numel == 1:
        return ir.broadcast(ir.flatten(x), (ir.product(shape),))
    x = ir.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return _axis_by_axis(x, lambda part, axis: ir.broadcast(part, ir.replaced(part.shape, 1, shape[axis])))


def _slice(node: ir.Node, x: Value, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]) -> Value:
    return _axis_by_axis(
        x, lambda part, axis: ir.slice_axis(part, 1, starts[axis], limits[axis], steps[axis])
    )


def _pad(
    node: ir.Node, x: Value, fill: Value, low: ir.Shape, high: ir.Shape, interior: tuple[int, ...]
) -> Value:
    return _axis_by_axis(
        x, lambda part, axis: ir.pad_axis(part, 1, low[axis], high[axis], fill, interior[axis])
    )


def _reverse(node: ir.Node, x: Value, axes: tuple[int, ...]) -> Value:
    return _axis_by_axis(x, lambda part, axis: ir.reverse(part, [1] * (axis in axes)))


def _reduce(node: ir.Node, x: Value, axes: tuple[int, ...]) -> Value:
    runs = [(cut, list(run)) for cut, run in itertools.groupby(range(x.rank), axes.__contains__)]
    if sum(cut for cut, _ in runs) > 1:  # One reduction, so that a half type is rounded once.
        x = ir.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
        return node.op(ir.reshape(x, (node.output.numel, x.numel // node.output.numel)), axes=(1,))
    merged = (x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :])
    return node.op(ir.reshape(x, [ir.product(sizes) for sizes in merged]), axes=(1,))


def _transpose(node: ir.Node, x: Value, permutation: tuple[int, ...]) -> Value:
    """Brings the axes to their places from the first on, each with those that already follow it."""
    waiting = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    wanted = [axis for axis in permutation if axis in waiting]
    sizes, placed = x.shape, ir.product(())
    while wanted:
        first, length = waiting.index(wanted[0]), 1
        while length < len(wanted) and waiting[first + length : first + length + 1] == [wanted[length]]:
            length += 1
        groups = waiting[:first], wanted[:length], waiting[first + length :]
        passed, moved, rest = (ir.product(sizes[axis] for axis in group) for group in groups)
        if first:
            before, after = [placed] * (placed != 1), [rest] * (rest != 1)
            x = ir.swap_axes(ir.reshape(x, (*before, passed, moved, *after)), len(before), len(before) + 1)
        waiting, wanted, placed = groups[0] + groups[2], wanted[length:], placed * moved
    return x


def _matmul(node: ir.Node, *operands: Value) -> Value:
    return node.op(
        *(ir.reshape(operand, (ir.product(operand.shape[:-2]), *operand.shape[-2:])) for operand in operands)
    )


_RULES = ir.OpTable[Callable[..., Value]](
    {
        "broadcast": _broadcast,
        "slice": _slice,
        "pad": _pad,
        "reverse": _reverse,
        "transpose": _transpose,
        "matmul": _matmul,
    }
)
