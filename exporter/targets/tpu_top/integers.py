"""Integers held as float32, which is exact for them below 2^24.

A sum or a product of exact operands is itself exact if it is below that limit. The module lists its integer
tensors, so that a runtime can refuse a call in which one is not.
"""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.ir import DType, Trait, Value
from exporter.passes.folding import splat_of
from exporter.passes.rewrite import Rewritten

EXACT_BITS = 24
# These constants mean "no bound" in a maximum or a minimum, so their rounding does not matter.
_EXTREMES = [end for dtype in (DType.I32, DType.I64) for end in (dtype.lowest, dtype.highest)]
_ARITHMETIC = ir.op_names("add", "sub", "mul", "neg", "abs", "reduce_sum")
_BITWISE = ir.op_names("and", "or", "xor")

WHOLE = ir.Op(
    "whole",
    lambda x, dtype: ir.TensorType(x.shape, dtype),
    lambda x, dtype: x.astype(dtype.numpy),
    traits={Trait.ELEMENTWISE},
    doc="Gives an integer dtype to whole numbers that fit it. Nothing is computed.",
    internal=True,
)


def _is_small(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits < EXACT_BITS


def _too_large(array: np.ndarray) -> np.ndarray:
    return array[(np.abs(array.astype(np.float64)) > 2**EXACT_BITS) & ~np.isin(array, _EXTREMES)]


def _is_argument(x: Value) -> bool:
    return _is_argument(x.node.inputs[0]) if x.node and x.made_by("reshape") else x.node is None


def _has_one_sign(x: Value) -> bool:
    """Whether all elements have the same sign, so that no partial sum is larger than the total."""
    if (node := x.node) is None:
        return False
    operands = node.inputs
    if node.is_a("reshape", "transpose"):
        return _has_one_sign(operands[0])
    if node.is_a("maximum", "minimum"):
        return splat_of(operands[1]) == 0
    return node.is_a("convert") and operands[0].dtype in (DType.BOOL, DType.U8)


# The dtypes for which the float32 operation gives the IR's result. Small integers would have to wrap.
NOT_INTEGERS = frozenset(dtype for dtype in DType if not dtype.is_integer)
NOT_SMALL_INTEGERS = frozenset(dtype for dtype in DType if not _is_small(dtype))


def is_exact_constant(node: ir.Node) -> bool:
    return not node.output.dtype.is_integer or not _too_large(node.attrs["value"]).size


def is_exact_sum(node: ir.Node) -> bool:
    return not node.output.dtype.is_integer or _has_one_sign(node.inputs[0])


def is_exact_conversion(node: ir.Node) -> bool:
    source, dtype = node.inputs[0], node.output.dtype
    if not dtype.is_integer:
        return True
    if source.dtype.is_float:  # `explicit_truncation` has replaced all but the conversions of arguments.
        return _is_argument(source)
    return not _is_small(dtype) or np.can_cast(source.dtype.numpy, dtype.numpy)


def explicit_truncation(node: ir.Node) -> Rewritten:
    if node.is_a("convert") and node.inputs[0].dtype.is_float and node.output.dtype.is_integer:
        return _as_integer(ir.trunc(node.inputs[0]), node.output.dtype)
    return None


def _as_integer(x: Value, dtype: DType) -> Value:
    if _is_small(dtype):
        span = 2.0**dtype.bits
        x = _floats(WHOLE(x, dtype=DType.I32))  # So that it is watched before it wraps.
        x = x - ir.floor((x - dtype.lowest) * (1 / span)) * span
    return WHOLE(x, dtype=dtype)


def _floats(x: Value) -> Value:
    return ir.convert(x, DType.F32)


def _quotient(a: Value, b: Value) -> Value:
    """The chip's division is off by a rounding or two, which the remainder shows."""
    size, divisor = ir.abs_(a), ir.maximum(ir.abs_(b), 1)
    count = ir.floor(size / divisor)
    left = size - count * divisor
    count = count + _floats(left >= divisor) - _floats(left < 0)
    return ir.select(ir.ne(a < 0, b < 0), -count, count)


def _bitwise(name: str, a: Value, b: Value, dtype: DType) -> Value:
    """On a new axis of bits, in two's complement."""
    powers = 2.0 ** np.arange(dtype.bits if _is_small(dtype) else EXACT_BITS + 1)

    def bits(x: Value) -> Value:
        shifted = ir.floor(ir.flatten(x)[:, None] * ir.constant(1 / powers, DType.F32))
        return ir.ne(ir.floor(shifted * 0.5) * 2, shifted)

    weights = np.append(powers[:-1], powers[-1] * (1 if dtype is DType.U8 else -1))
    total = ir.reduce_sum(_floats(ir.OPS[name](bits(a), bits(b))) * ir.constant(weights, DType.F32), 1)
    return WHOLE(ir.reshape(total, a.shape), dtype=dtype)


def _power_of_two(amount: Value, sign: int) -> Value:
    if (known := splat_of(amount)) is not None:
        return ir.constant(2.0 ** (sign * known), DType.F32)
    table = ir.constant(2.0 ** (sign * np.arange(64.0)), DType.F32)
    return ir.take(table, ir.clamp(ir.convert(amount, DType.I32), 0, 63))


def in_floats(node: ir.Node) -> Rewritten:
    """A rewrite rule for the integer operations that have no float32 rule."""
    name, dtype = node.op.name, node.outputs[0].dtype
    if node.is_a("random_bits"):
        raise ir.Inexpressible("tpu-top holds integers as float32, so it cannot generate random bits")
    if not dtype.is_integer:
        return None
    if node.is_a("constant") and (far := _too_large(node.attrs["value"])).size:
        raise ir.Inexpressible(
            f"tpu-top holds integers as float32, exact up to 2^24, and {far[0]} exceeds that"
        )
    if node.is_a("convert"):
        x = node.inputs[0]
        return _as_integer(ir.trunc(x) if x.dtype.is_float else _floats(x), dtype)
    if node.is_a("reduce_sum") and not _is_small(dtype):
        sides = (bound(node.inputs[0], 0) for bound in (ir.maximum, ir.minimum))
        return ir.add(*(node.op(side, **node.attrs) for side in sides))
    if node.is_a("not"):
        return (dtype.highest if dtype is DType.U8 else -1) - node.inputs[0]
    if name in _BITWISE:
        return _bitwise(name, _floats(node.inputs[0]), _floats(node.inputs[1]), dtype)
    if node.is_a("div"):
        return _as_integer(_quotient(*map(_floats, node.inputs)), dtype)
    if node.is_a("shift_left"):
        return _as_integer(_floats(node.inputs[0]) * _power_of_two(node.inputs[1], 1), dtype)
    if node.is_a("shift_right"):
        return WHOLE(ir.floor(_floats(node.inputs[0]) * _power_of_two(node.inputs[1], -1)), dtype=dtype)
    return None


def to_watch(graph: ir.Graph) -> list[Value]:
    """The integers that are exact only if they are small: all but those that may just pass on an extreme."""
    watched: dict[Value, None] = {}
    unbounded: set[Value] = set()
    for node in graph.nodes:
        name, result = node.op.name, node.outputs[0]
        if node.is_a("constant"):
            is_unbounded = result.dtype.is_integer and bool(np.isin(node.attrs["value"], _EXTREMES).any())
        elif name in _ARITHMETIC or node.is_a("convert"):
            is_unbounded = False
            watched |= dict.fromkeys(value for value in node.inputs if value.dtype.is_integer)
        else:
            is_unbounded = not node.has(Trait.COMPARISON) and not unbounded.isdisjoint(node.inputs)
        if is_unbounded:
            unbounded.add(result)
        elif result.dtype.is_integer and (name in _ARITHMETIC or node.is_a("convert", "whole")):
            watched[result] = None
    return list(watched)
