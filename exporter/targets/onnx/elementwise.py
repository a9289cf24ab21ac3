"""Rules for operations on single elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_ir import DataType

from exporter import ir
from exporter.ir import DType
from exporter.passes.casts import goes_by_int32
from exporter.passes.folding import splat_of
from exporter.targets.rules import Translation

from . import functions
from .builder import Builder, Tensor
from .departures import (
    ELU_NEAR_ZERO,
    FUSED_NAN_TESTS,
    GREATER_NAN,
    NAN_IN_MAXIMUM,
    NEGATIVE_ZERO,
    SIGMOID_TAIL,
    SOFTPLUS_TAIL,
)
from .facts import follows_a_layer, may_be_nan
from .opsets import OLDEST, element_type
from .table import AT_MOST_SINGLE, FLOATS, INTEGERS, NUMBERS, ORDERED, SINGLE, rule

_BITWISE_OPSET = 18
_DIRECT = {
    "exp": ("Exp", FLOATS),
    "expm1": ("Expm1", FLOATS),
    "log": ("Log", FLOATS),
    "log1p": ("Log1p", FLOATS),
    "sqrt": ("Sqrt", FLOATS),
    "sin": ("Sin", FLOATS),
    "cos": ("Cos", FLOATS),
    "tan": ("Tan", SINGLE),
    "tanh": ("Tanh", FLOATS),
    "erf": ("Erf", SINGLE),
    "floor": ("Floor", FLOATS),
    "ceil": ("Ceil", FLOATS),
    "round": ("Round", FLOATS),
    "neg": ("Neg", NUMBERS),
    "abs": ("Abs", NUMBERS),
    "add": ("Add", NUMBERS),
    "sub": ("Sub", NUMBERS),
    "mul": ("Mul", NUMBERS),
    "pow": ("Pow", FLOATS),
    "eq": ("Equal", NUMBERS | {DType.BOOL}),
    "lt": ("Less", NUMBERS),
    "le": ("LessOrEqual", NUMBERS),
    functions.HARD_SWISH.name: ("HardSwish", SINGLE),
    functions.SOFTSIGN.name: ("Softsign", SINGLE),
    functions.MODULO.name: ("Mod", NUMBERS),
    **{op.name: (op_type, SINGLE) for op_type, op in functions.TRANSCENDENTAL.items()},
}


def _direct(op_type: str) -> Translation:
    return lambda b, *operands, **numbers: b.add(op_type, operands, numbers)


def _bitwise(op_type: str) -> Translation:
    return lambda b, *operands: b.add(op_type if b.dtype is DType.BOOL else f"Bitwise{op_type}", operands, {})


def _first_bitwise_opset(node: ir.Node) -> int:
    return OLDEST if node.output.dtype is DType.BOOL else _BITWISE_OPSET


for _name, (_op_type, _kernels) in _DIRECT.items():
    rule(_name, _op_type, _kernels)(_direct(_op_type))
for _name in ("not", "and", "or", "xor"):
    rule(_name, since=_first_bitwise_opset)(_bitwise(_name.title()))
for _op in (functions.UNIT_ELU, functions.ELU):
    rule(_op.name, "Elu", dtypes=AT_MOST_SINGLE, when=lambda _: not ELU_NEAR_ZERO.applies())(_direct("Elu"))
for _op, _op_type in ((functions.SOFTPLUS, "Softplus"), (functions.MISH, "Mish")):
    rule(_op.name, _op_type, SINGLE, when=lambda _: not SOFTPLUS_TAIL.applies())(_direct(_op_type))

rule(functions.LEAKY_RELU.name, "LeakyRelu", dtypes=AT_MOST_SINGLE)(_direct("LeakyRelu"))
rule(functions.IS_INF.name, "IsInf", when=lambda _: not FUSED_NAN_TESTS.applies())(_direct("IsInf"))
rule("rsqrt", "Sqrt")(lambda b, x: b.Reciprocal(b.Sqrt(x)))
rule("bitcast", "BitCast")(lambda b, x, dtype: b.BitCast(x, to=int(element_type(dtype))))
rule("gelu", "Gelu", SINGLE)(
    lambda b, x, approximate: b.Gelu(x, approximate="tanh" if approximate else "none")
)


@rule("convert")
def _convert(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    return b.cast(b.cast(x, DType.I32) if goes_by_int32(b.dtype, dtype) else x, dtype)


def _greater(b: Builder, x: Tensor, y: Tensor, suffix: str) -> Tensor:
    if any(map(may_be_nan, b.node.inputs)) and GREATER_NAN.applies():
        return b.shared(f"Less{suffix}", y, x)
    return b.shared(f"Greater{suffix}", x, y)


rule("gt", "Greater", NUMBERS)(lambda b, x, y: _greater(b, x, y, ""))
rule("ge", "GreaterOrEqual", NUMBERS)(lambda b, x, y: _greater(b, x, y, "OrEqual"))


@rule("ne", "Equal", NUMBERS | {DType.BOOL})
def _not_equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.is_nan(x) if x is y and b.dtype.is_float else b.Not(b.Equal(x, y))


@rule("logistic", "Sigmoid")
def _logistic(b: Builder, x: Tensor) -> Tensor:
    hides_error = b.dtype is DType.F16 or (b.dtype is not DType.F64 and b.node.output in b.facts.gates)
    if hides_error or not SIGMOID_TAIL.applies():
        return b.Sigmoid(x)
    wide = b.dtype.accumulator
    result = b.Reciprocal(b.Add(b.Exp(b.Neg(x if wide is b.dtype else b.cast(x, wide))), b.scalar(1, wide)))
    return result if wide is b.dtype else b.cast(result, b.dtype)


rule(functions.SILU.name, "Sigmoid")(lambda b, x: b.Mul(x, _logistic(b, x)))


@rule(functions.PRELU.name, "PRelu", SINGLE)
def _prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    # Some engines take a vector of slopes to be for axis 1, so the slope gets the operand's rank.
    missing = b.node.output.rank - len(slope.shape or ())
    return b.PRelu(x, b.Unsqueeze(slope, range(missing)) if missing else slope)


def _with_nan(b: Builder, result: Tensor, operands: Sequence[Tensor], fill: Tensor | None = None) -> Tensor:
    """The result where no operand is NaN, and elsewhere NaN or the fill."""
    doubtful = [x for x, value in zip(operands, b.node.inputs, strict=True) if may_be_nan(value)]
    if doubtful and len(operands) == 1 and fill is None and follows_a_layer(b.node.inputs[0]):
        NAN_IN_MAXIMUM.leave_out()
    elif doubtful and NAN_IN_MAXIMUM.applies():
        for x in doubtful:
            result = b.Where(b.Equal(x, x), result, x if fill is None else fill)
    return result


rule("maximum", "Max", ORDERED)(lambda b, *operands: _with_nan(b, b.Max(*operands), operands))
rule("minimum", "Min", ORDERED)(lambda b, *operands: _with_nan(b, b.Min(*operands), operands))
rule(functions.RELU.name, "Relu")(lambda b, x: _with_nan(b, b.Relu(x), [x]))
rule(functions.SIGN.name, "Sign")(lambda b, x: _with_nan(b, b.Sign(x), [x], b.scalar(0)))
rule(functions.CLIP.name, "Clip")(
    lambda b, x, low, high: _with_nan(b, b.Clip(x, b.scalar(low), b.scalar(high)), [x])
)
rule(functions.HARD_SIGMOID.name, "HardSigmoid", dtypes=AT_MOST_SINGLE)(
    lambda b, x: _with_nan(b, b.HardSigmoid(x, alpha=1 / 6, beta=0.5), [x])
)


@rule("div", "Div", ORDERED)
def _divide(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    is_reciprocal = b.dtype.is_float and b.number_of(x) == 1
    return b.Reciprocal(y) if is_reciprocal else b.Div(x, y)


@rule("rem", "Mod", ORDERED)
def _remainder(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Before opset 28, `fmod=1` is only for floats. Without it, the result has the divisor's sign."""
    if b.dtype.is_float:
        return b.Mod(x, y, fmod=1)
    if all(b.facts.ranges[value].numbers[0] >= 0 for value in b.node.inputs):
        return b.Mod(x, y)
    return b.Sub(x, b.Mul(b.Div(x, y), y))


def _shift(direction: str) -> Translation:
    def emit(b: Builder, x: Tensor, amount: Tensor) -> Tensor:
        # BitShift takes only unsigned types, and ONNX Runtime has no kernel for 16 bits.
        bits = b.dtype.bits
        unsigned = int(DataType[f"UINT{32 if bits == 16 else bits}"])
        x = b.Cast(x, to=unsigned)
        if bits == 16 and direction == "RIGHT":
            x = b.Mod(x, b.Cast(b.scalar(1 << 16, DType.I32), to=unsigned))
        return b.cast(b.BitShift(x, b.Cast(amount, to=unsigned), direction=direction), b.dtype)

    return emit


rule("shift_left", dtypes=INTEGERS)(_shift("LEFT"))
rule("shift_right_logical", dtypes=INTEGERS)(_shift("RIGHT"))


def _may_be_negative_zero(value: ir.Value) -> bool:
    known = splat_of(value)
    return known is None or (known == 0 and math.copysign(1, known) < 0)


@rule("select", "Where", ORDERED, when=lambda node: node.output.dtype is not DType.BOOL)
def _select(b: Builder, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    _, first, second = b.node.inputs
    is_at_risk = b.dtype.is_float and _may_be_negative_zero(first) and b.node.output in b.facts.signed_zeros
    if not (is_at_risk and NEGATIVE_ZERO.applies()):
        return b.Where(condition, chosen, otherwise)
    # ONNX Runtime's optimiser would undo a Not.
    opposite = b.Xor(condition, b.scalar(True, DType.BOOL))
    if not _may_be_negative_zero(second):
        return b.Where(opposite, otherwise, chosen)
    return b.Mul(b.Where(opposite, b.scalar(1), chosen), b.Where(condition, b.scalar(1), otherwise))
