"""Rules for operations on single elements."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import DataType

from exporter import ir
from exporter.ir import DType
from exporter.passes.folding import constant_of, splat_of
from exporter.targets.rules import Translation

from .builder import Builder, Tensor, element_type
from .table import ALL, FLOATS, INTEGERS, NUMBERS, ORDERED, RULES, SINGLE

_BITS = INTEGERS | {DType.BOOL}
_DIRECT = {
    "exp": ("Exp", FLOATS),
    "log": ("Log", FLOATS),
    "sqrt": ("Sqrt", FLOATS),
    "sin": ("Sin", FLOATS),
    "cos": ("Cos", FLOATS),
    "tan": ("Tan", SINGLE),
    "tanh": ("Tanh", FLOATS),
    "erf": ("Erf", SINGLE),
    "floor": ("Floor", FLOATS),
    "ceil": ("Ceil", FLOATS),
    "round": ("Round", FLOATS),
    "neg": ("Neg", NUMBERS - {DType.U8}),
    "abs": ("Abs", NUMBERS),
    "sub": ("Sub", NUMBERS),
    "mul": ("Mul", NUMBERS),
    "pow": ("Pow", FLOATS),
    "eq": ("Equal", NUMBERS | {DType.BOOL}),
    "lt": ("Less", NUMBERS),
    "le": ("LessOrEqual", NUMBERS),
    "gt": ("Greater", NUMBERS),
    "ge": ("GreaterOrEqual", NUMBERS),
}


def _direct(op_type: str) -> Translation:
    return lambda b, *operands: b.add(op_type, operands, {})


def _bitwise(op_type: str) -> Translation:
    return lambda b, *operands: b.add(op_type if b.dtype is DType.BOOL else f"Bitwise{op_type}", operands, {})


for _name, (_op_type, _dtypes) in _DIRECT.items():
    RULES(_name, dtypes=_dtypes)(_direct(_op_type))
for _name in ("not", "and", "or", "xor"):
    RULES(_name, dtypes=_BITS)(_bitwise(_name.title()))

RULES("rsqrt", dtypes=FLOATS)(lambda b, x: b.Reciprocal(b.Sqrt(x)))
RULES("convert")(lambda b, x, dtype: b.cast(x, dtype))
RULES("bitcast")(lambda b, x, dtype: b.BitCast(x, to=int(element_type(dtype))))
RULES("gelu", dtypes=SINGLE)(
    lambda b, x, approximate: b.Gelu(x, approximate="tanh" if approximate else "none")
)


@RULES("add", dtypes=NUMBERS)
def _add(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    # The runtime fuses an Add with a LayerNormalization into a kernel that is slower and less accurate.
    return b.Sum(x, y) if b.node.output in b.facts.normalised else b.Add(x, y)


@RULES("ne", dtypes=NUMBERS | {DType.BOOL})
def _not_equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.IsNaN(x) if x is y and b.dtype.is_float else b.Not(b.Equal(x, y))


@RULES("logistic", dtypes=FLOATS)
def _logistic(b: Builder, x: Tensor) -> Tensor:
    # The runtime's Sigmoid is only right to 1e-7 absolute, so a logarithm of its lower tail is far off.
    if b.dtype is DType.F32 and b.node.output in b.facts.gates:
        return b.Sigmoid(x)
    return b.Reciprocal(b.Add(b.Exp(b.Neg(x)), b.scalar(1)))


def _scalar_of(b: Builder, x: Tensor | None) -> float | None:
    known = None if x is None else b.module.initializers.get(x)
    return known.item() if known is not None and known.ndim == 0 else None


@RULES("maximum", dtypes=ORDERED)
def _maximum(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.Relu(x) if b.dtype.is_float and _scalar_of(b, y) == 0 else b.Max(x, y)


@RULES("minimum", dtypes=ORDERED)
def _minimum(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    raised, high = x.producer(), _scalar_of(b, y)
    if b.dtype is DType.F32 and high is not None and raised and raised.op_type in ("Relu", "Max"):
        low = 0 if raised.op_type == "Relu" else _scalar_of(b, raised.inputs[1])
        if low is not None and -math.inf < low <= high < math.inf:
            return b.Clip(raised.inputs[0], b.scalar(low), y)
    return b.Min(x, y)


def _harmless_divisor(b: Builder, y: Tensor) -> Tensor:
    """1 in place of 0, which stops the run, and of -1, by which the lowest integer kills the process."""
    array = constant_of(b.node.inputs[1])
    known = splat_of(b.node.inputs[1]) if array is None else array
    if known is not None and not np.isin(known, (0, -1)).any():
        return y
    harmful = b.Equal(y, b.scalar(0))
    if b.dtype is not DType.U8:
        harmful = b.Or(harmful, b.Equal(y, b.scalar(-1)))
    return b.Where(harmful, b.scalar(1), y)


@RULES("div", dtypes=ORDERED)
def _divide(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if b.dtype.is_float:
        return b.Reciprocal(y) if _scalar_of(b, x) == 1 else b.Div(x, y)
    divisor = _harmless_divisor(b, y)
    if divisor is y or b.dtype is DType.U8:
        return b.Div(x, divisor)
    return b.Where(b.Equal(y, b.scalar(-1)), b.Neg(x), b.Div(x, divisor))


@RULES("rem", dtypes=ORDERED)
def _remainder(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.Mod(x, y if b.dtype.is_float else _harmless_divisor(b, y), fmod=1)


def _shift(direction: str) -> Translation:
    def emit(b: Builder, x: Tensor, amount: Tensor) -> Tensor:
        # BitShift takes only unsigned types, and has no kernel for 16 bits.
        unsigned = int(DataType[f"UINT{32 if b.dtype.bits == 16 else b.dtype.bits}"])
        x = b.Cast(x, to=unsigned)
        if b.dtype.bits == 16:
            x = b.BitwiseAnd(x, b.Cast(b.scalar(0xFFFF, DType.I32), to=unsigned))
        return b.cast(b.BitShift(x, b.Cast(amount, to=unsigned), direction=direction), b.dtype)

    return emit


RULES("shift_left", dtypes=ALL)(_shift("LEFT"))
RULES("shift_right_logical", dtypes=ALL)(_shift("RIGHT"))


def _may_be_negative_zero(value: ir.Value) -> bool:
    known = splat_of(value)
    return known is None or (known == 0 and math.copysign(1, known) < 0)


@RULES("select", dtypes=ORDERED, when=lambda node: node.output.dtype is not DType.BOOL)
def _select(b: Builder, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    _, first, second = b.node.inputs
    if not (b.dtype.is_float and _may_be_negative_zero(first) and b.node.output in b.facts.signed_zeros):
        return b.Where(condition, chosen, otherwise)
    # The runtime's Where turns -0.0 into 0.0 in its first choice, and its optimiser would undo a Not.
    opposite = b.Xor(condition, b.scalar(True, DType.BOOL))
    if not _may_be_negative_zero(second):
        return b.Where(opposite, otherwise, chosen)
    return b.Mul(b.Where(opposite, b.scalar(1), chosen), b.Where(condition, b.scalar(1), otherwise))
