"""Computes int64 in int32 and float64 in float32, and refuses what is known not to fit."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping

import numpy as np

from exporter import ir
from exporter.errors import Refusal
from exporter.ir import DType, Trait, Value

from ..dead_code import remove_dead_code
from ..folding import constant_of, splat_of
from ..legalize import refusal_of, refuse
from ..rewrite import Rewritten, rewrite

Narrowed = Mapping[DType, DType]
# Like views, these give results about as large as their largest operand.
_KEEP_MAGNITUDE = ir.op_names("concat", "neg", "abs", "or", "xor", "convert", "add", "sub")


def prepare_narrowing(graph: ir.Graph, narrowed: Narrowed, target: str) -> ir.Graph:
    """Rewrites nodes that narrowing would harm needlessly, and refuses those that cannot be narrowed."""
    graph = remove_dead_code(rewrite(graph, functools.partial(keep_meaning, narrowed=narrowed)))
    refusals: list[Refusal] = []
    reach: dict[Value, float] = {}
    for node in graph.walk():
        if problem := _problem(node, narrowed, reach):
            wide = next(value.dtype for value in (*node.outputs, *node.inputs) if value.dtype in narrowed)
            reason = f"{target} computes {wide.value} in {narrowed[wide].value}, and {problem}"
            refusals.append(refusal_of(node, reason))
    if refusals:
        raise refuse(refusals)
    return graph


def _largest(dtype: DType) -> float:
    return float(dtype.finfo.max) if dtype.is_float else dtype.highest


def _saturated(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The nearest value that the dtype has, for each element."""
    low = -_largest(dtype) if dtype.is_float else dtype.lowest
    return np.where(np.isfinite(array), np.clip(array, low, _largest(dtype)), array)


def _misfits(array: np.ndarray, dtype: DType) -> np.ndarray:
    return array[np.isfinite(array) & (_saturated(array, dtype) != array)]


def keep_meaning(node: ir.Node, narrowed: Narrowed) -> Rewritten:
    if not node.inputs or (narrow := narrowed.get(node.inputs[0].dtype)) is None:
        return None
    first, second = node.inputs[0], node.inputs[-1]
    if node.is_a("maximum", "minimum") or node.has(Trait.COMPARISON):
        return _against_far_bound(node, narrow)
    if node.is_a("shift_left", "shift_right") and not 0 <= (splat_of(second) or -1) < narrow.bits:
        return node.op(first, ir.minimum(second, narrow.bits - 1))
    # An optimizer's `1 - beta ** step`. Rounding beta first would change it in its fifth digit.
    if node.is_a("pow") and 0.5 < (base := splat_of(first) or 0) < 2 and base != 1:
        return ir.exp(second * math.log(base))
    if node.is_a("sub") and splat_of(first) == 1 and (power := second.made_by("exp")):
        return -ir.expm1(power.inputs[0])
    return None


def _against_far_bound(node: ir.Node, narrow: DType) -> Rewritten:
    """A bound outside the narrow range, such as int64's lowest, is on the same side of every value."""
    for place, operand in enumerate(node.inputs):
        bound, other = splat_of(operand), node.inputs[1 - place]
        if bound is None or not _misfits(np.array([bound]), narrow).size:
            continue
        if node.is_a("maximum", "minimum") and (bound < 0) == (node.is_a("maximum")):
            return node.op(other, ir.full_like(other, _saturated(np.array(bound), narrow)))
        if node.has(Trait.COMPARISON) and narrow.is_integer and node.op.evaluate:
            outcome = node.op.evaluate(*((0, bound) if place else (bound, 0)))
            return ir.full_like(node.output, bool(outcome))
    return None


def _problem(node: ir.Node, narrowed: Narrowed, reach: dict[Value, float]) -> str:
    """`reach` is how large each integer gets even if no input is larger than 1."""
    name = node.op.name
    if node.is_a("random_bits"):
        reach[node.output] = DType.I32.highest
    if not any(value.dtype in narrowed for value in (*node.inputs, *node.outputs)):
        return ""
    if node.is_a("bitcast", "shift_right_logical", "custom_call"):
        return f"the result of {name} depends on the dtype's width"
    narrow, result = narrowed.get(node.outputs[0].dtype), node.outputs[0]
    if narrow is None:
        return ""
    if node.is_a("constant") and (far := _misfits(node.attrs["value"].reshape(-1), narrow)).size:
        return f"the constant {far[0]} does not fit"
    if narrow.is_float:
        return ""
    sizes = [reach.get(value, 1) for value in node.inputs]
    if node.is_a("constant"):
        reach[result] = float(np.abs(node.attrs["value"]).max(initial=0))
    elif node.is_a("iota") and isinstance(length := node.attrs["length"], int):
        reach[result] = length - 1
    elif node.has(Trait.VIEW) or name in _KEEP_MAGNITUDE:
        reach[result] = max(sizes)
    elif node.is_a("mul", "shift_left"):
        amounts = constant_of(node.inputs[1]) if node.is_a("shift_left") else None
        factor = sizes[1] if node.is_a("mul") else 1 if amounts is None else 2.0 ** amounts.max(initial=0)
        reach[result] = sizes[0] * factor
        if max(sizes) <= narrow.highest < reach[result]:
            return f"a product reaches {reach[result]:.3g}"
    return ""


def _narrow_attr(attr: ir.Attribute, narrowed: Narrowed) -> ir.Attribute:
    if isinstance(attr, DType):
        return narrowed.get(attr, attr)
    if isinstance(attr, ir.TensorType):
        return ir.TensorType(attr.shape, narrowed.get(attr.dtype, attr.dtype))
    if isinstance(attr, tuple) and attr and isinstance(attr[0], ir.TensorType):
        return tuple(_narrow_attr(type, narrowed) for type in attr)
    return attr


def as_narrowed(node: ir.Node, narrowed: Narrowed) -> ir.Node:
    """A stand-in with the types that the node will have, for asking whether a target supports it."""
    if not (node.regions or any(value.dtype in narrowed for value in (*node.inputs, *node.outputs))):
        return node
    inputs = tuple(Value(_narrow_attr(value.type, narrowed), value.node, value.name) for value in node.inputs)
    view = ir.Node(_narrow_op(node.op, tuple(narrowed.items())), inputs, {}, node.origin)
    view.attrs = {key: _narrow_data(attr, narrowed) for key, attr in node.attrs.items()}
    view.outputs = tuple(Value(_narrow_attr(value.type, narrowed), view) for value in node.outputs)
    return view


def _narrow_data(attr: ir.Attribute, narrowed: Narrowed) -> ir.Attribute:
    if isinstance(attr, ir.Graph):
        return narrow(attr, narrowed)
    if isinstance(attr, np.ndarray) and (dtype := narrowed.get(DType.of(attr.dtype))):
        # The identity of a max or a min saturates. Any other folded integer wraps, as it would at run time.
        saturates = dtype.is_float or np.isin(attr, (DType.I64.lowest, DType.I64.highest))
        return np.where(saturates, _saturated(attr, dtype), attr).astype(dtype.numpy)
    return _narrow_attr(attr, narrowed)


@functools.cache
def _narrow_op(op: ir.Op, pairs: tuple[tuple[DType, DType], ...]) -> ir.Op:
    """Some operations give int64 whatever their operands are. Their narrow variants keep their names."""
    if Trait.INT64_RESULT not in op.traits:
        return op
    return op.variant(
        Trait.NARROWED,
        infer=lambda *operands, **attrs: _narrow_attr(op.infer(*operands, **attrs), dict(pairs)),
    )


def narrow(graph: ir.Graph, narrowed: Narrowed, only: Collection[ir.Node] | None = None) -> ir.Graph:
    """The graph with other dtypes throughout, in its arguments and results too.

    With `only`, just in those nodes, which must share no wide value with the rest of the graph.
    """
    result, at_entry = ir.Graph(graph.scope), narrowed if only is None else {}
    new = {value: result.add_input(_narrow_attr(value.type, at_entry), value.name) for value in graph.inputs}
    for old in graph.nodes:
        view = as_narrowed(old, narrowed) if only is None or old in only else old
        operands = tuple(new[value] for value in old.inputs)
        if old.is_a("convert") and operands[0].dtype is view.output.dtype:
            new[old.output] = operands[0]
            continue
        node = ir.Node(view.op, operands, view.attrs, old.origin)
        node.outputs = tuple(Value(value.type, node) for value in view.outputs)
        result.nodes.append(node)
        new.update(zip(old.outputs, node.outputs, strict=True))
    result.outputs = [new[value] for value in graph.outputs]
    return result
