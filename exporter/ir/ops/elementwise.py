"""Operations on single elements. Operands of a node have one shape and one dtype.

The builders broadcast, and give numbers and sizes the dtype of the other operand. Floating point is
IEEE 754, so NaN propagates. Half types compute in float32 and round once. Integers wrap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..graph import Op, Operand, Value
from ..traits import Trait
from ..types import DType, TensorType
from .checks import require, same_shape, same_type
from .shape import bitcast, broadcast, broadcast_shapes, constant, convert

_FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {DType.BOOL}


def _lift(operands: Sequence[Operand]) -> list[Value]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    return [operand if isinstance(operand, Value) else constant(operand, dtype) for operand in operands]


def broadcast_all(*values: Value) -> list[Value]:
    if all(value.shape == values[0].shape for value in values[1:]):
        return list(values)
    shape = broadcast_shapes(*(value.shape for value in values))
    return [broadcast(value, shape) for value in values]


def _define(
    name: str,
    meaning: Callable[..., np.ndarray],
    dtypes: Collection[DType],
    doc: str,
    *,
    signature: str,
    compares: bool = False,
) -> Callable[..., Value]:
    def infer(*operands: TensorType) -> TensorType:
        first = same_type(*operands)
        require(first.dtype in dtypes, "is not defined for this dtype")
        return TensorType(first.shape, DType.BOOL) if compares else first

    traits = {Trait.ELEMENTWISE, Trait.COMPARISON} if compares else {Trait.ELEMENTWISE}
    op = Op(name, infer, meaning, signature=signature, traits=traits, doc=doc)
    return lambda *operands: op(*broadcast_all(*_lift(operands)))


_unary = functools.partial(_define, signature="x")
_binary = functools.partial(_define, signature="x, y")
_comparison = functools.partial(_binary, compares=True)


def _special(name: str) -> Callable[[np.ndarray], np.ndarray]:
    def meaning(x: np.ndarray) -> np.ndarray:
        import scipy.special  # Slow to import, and only the interpreter needs it.

        return getattr(scipy.special, name)(x)

    return meaning


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # NumPy takes a square root for a broadcast 0.5, which is wrong at minus infinity.
    return np.power(np.append(a, a.dtype.type(1)), np.append(b, b.dtype.type(1)))[:-1].reshape(a.shape)


def _shift_right_logical(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    unsigned = f"u{a.dtype.itemsize}"
    return (a.astype(unsigned) >> b.astype(unsigned)).astype(a.dtype)


exp = _unary("exp", np.exp, _FLOATS, "e to the power x.")
expm1 = _unary("expm1", np.expm1, _FLOATS, "exp(x) - 1, accurate near zero.")
log = _unary("log", np.log, _FLOATS, "The natural logarithm.")
log1p = _unary("log1p", np.log1p, _FLOATS, "log(1 + x), accurate near zero.")
sqrt = _unary("sqrt", np.sqrt, _FLOATS, "The square root.")
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x), _FLOATS, "1 / sqrt(x).")
sin = _unary("sin", np.sin, _FLOATS, "The sine.")
cos = _unary("cos", np.cos, _FLOATS, "The cosine.")
tan = _unary("tan", np.tan, _FLOATS, "The tangent.")
tanh = _unary("tanh", np.tanh, _FLOATS, "The hyperbolic tangent.")
logistic = _unary("logistic", _special("expit"), _FLOATS, "1 / (1 + exp(-x)).")
erf = _unary("erf", _special("erf"), _FLOATS, "The error function.")
erfc = _unary("erfc", _special("erfc"), _FLOATS, "1 - erf(x), accurate for large x.")
floor = _unary("floor", np.floor, _FLOATS, "Rounds down.")
ceil = _unary("ceil", np.ceil, _FLOATS, "Rounds up.")
round_ = _unary("round", np.rint, _FLOATS, "Rounds to the nearest integer, and halves to the even one.")
neg = _unary("neg", np.negative, _NUMBERS, "-x.")
abs_ = _unary("abs", np.abs, _NUMBERS, "The absolute value.")

add = _binary("add", np.add, _NUMBERS, "x + y.")
sub = _binary("sub", np.subtract, _NUMBERS, "x - y.")
mul = _binary("mul", np.multiply, _NUMBERS, "x * y.")
div = _binary(
    "div",
    _divide,
    _NUMBERS,
    "x / y. Integers truncate. An integer divisor of zero, an error in PyTorch, gives an unspecified result.",
)
rem = _binary(
    "rem",
    np.fmod,
    _NUMBERS,
    "The remainder of x / y, with the sign of x. An integer divisor of zero gives an unspecified result.",
)
pow_ = _binary(
    "pow", _power, _FLOATS, "x to the power y, as C's pow: a negative base needs a whole exponent."
)
atan2 = _binary(
    "atan2", np.arctan2, _FLOATS, "The angle whose tangent is x / y, in the quadrant that their signs give."
)
maximum = _binary(
    "maximum",
    np.maximum,
    _NUMBERS,
    "The greater operand. NaN wins, and the sign of a zero result is unspecified.",
)
minimum = _binary(
    "minimum",
    np.minimum,
    _NUMBERS,
    "The lesser operand. NaN wins, and the sign of a zero result is unspecified.",
)

not_ = _unary("not", np.invert, _BITS, "Inverts every bit.")
and_ = _binary("and", np.bitwise_and, _BITS, "Bitwise and.")
or_ = _binary("or", np.bitwise_or, _BITS, "Bitwise or.")
xor = _binary("xor", np.bitwise_xor, _BITS, "Bitwise exclusive or.")
shift_left = _binary("shift_left", np.left_shift, _INTEGERS, "x << y. y is from 0 to the width less one.")
shift_right = _binary(
    "shift_right",
    np.right_shift,
    _INTEGERS,
    "x >> y, copying the sign bit of a signed type. y is from 0 to the width less one.",
)
shift_right_logical = _binary(
    "shift_right_logical",
    _shift_right_logical,
    _INTEGERS,
    "x >> y, filling with zeros. y is from 0 to the width less one.",
)

eq = _comparison("eq", np.equal, frozenset(DType), "x == y, which is false for NaN.")
ne = _comparison("ne", np.not_equal, frozenset(DType), "x != y, which is true for NaN.")
lt = _comparison("lt", np.less, _NUMBERS, "x < y, which is false for NaN.")
le = _comparison("le", np.less_equal, _NUMBERS, "x <= y, which is false for NaN.")
gt = _comparison("gt", np.greater, _NUMBERS, "x > y, which is false for NaN.")
ge = _comparison("ge", np.greater_equal, _NUMBERS, "x >= y, which is false for NaN.")


def _select_type(condition: TensorType, chosen: TensorType, otherwise: TensorType) -> TensorType:
    require(condition.dtype is DType.BOOL, "the condition must be bool")
    same_shape(condition.shape, chosen.shape)
    return same_type(chosen, otherwise)


SELECT = Op(
    "select",
    _select_type,
    np.where,
    signature="condition, chosen, otherwise",
    traits={Trait.ELEMENTWISE},
    doc="`chosen` where the condition is true, and `otherwise` elsewhere.",
)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return SELECT(*broadcast_all(condition, *_lift((chosen, otherwise))))


def is_nan(x: Value) -> Value:
    return ne(x, x)


def is_inf(x: Value) -> Value:
    return eq(abs_(x), np.inf)


def sign_bit(x: Value) -> Value:
    """True for negative numbers and for -0.0, and false for NaN."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


def _stored_sign_type(x: TensorType) -> TensorType:
    require(x.dtype.is_float, "is defined only for floats")
    return TensorType(x.shape, DType.BOOL)


def _expand_stored_sign(x: Value) -> Value:
    x = convert(x, x.dtype.accumulator)
    return bitcast(x, DType.I64 if x.dtype is DType.F64 else DType.I32) < 0


STORED_SIGN = Op(
    "stored_sign",
    _stored_sign_type,
    np.signbit,
    _expand_stored_sign,
    signature="x",
    traits={Trait.ELEMENTWISE},
    doc="Whether a float's sign bit is set, also in a zero or a NaN.",
)


def stored_sign(x: Value) -> Value:
    """`sign_bit`, and also a NaN's. A target that cannot reinterpret bits checks that there is no NaN."""
    return STORED_SIGN(x) if x.dtype.is_float else x < 0


def trunc(x: Value) -> Value:
    return select(x < 0, ceil(x), floor(x))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def floor_divide(a: Operand, b: Operand) -> Value:
    """Python's `//` on integers."""
    a, b = _lift((a, b))
    left = rem(a, b)
    return a / b - convert(ne(left, 0) & ne(left < 0, b < 0), a.dtype)


def modulo(a: Operand, b: Operand) -> Value:
    """Python's `%`: the result has the divisor's sign."""
    a, b = _lift((a, b))
    left = rem(a, b)
    wrong_sign = ne(left, 0) & ne(left < 0, b < 0)
    # An integer sum must not overflow even where it is not used: some targets stop on that.
    return select(wrong_sign, left + b, left) if a.dtype.is_float else left + select(wrong_sign, b, 0)
