"""Elementwise operations on scalars, for the body of a `linalg.generic`. Integers are signless here."""

from __future__ import annotations

import functools

from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType
from exporter.targets.mlir import RuleTable

from .emitter import Emitter
from .functions import SMALL_SINE

# Operation name -> `rule(emitter, dtype of the first operand, *operands, **attributes)`.
SCALARS = RuleTable()

_UNSIGNED = (DType.U8, DType.BOOL)
# The operation for floats, for signed integers and for unsigned ones.
_ARITH = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "maximum": ("maximumf", "maxsi", "maxui"),
    "minimum": ("minimumf", "minsi", "minui"),
    "and": ("", "andi", "andi"),
    "or": ("", "ori", "ori"),
    "xor": ("", "xori", "xori"),
    "shift_left": ("", "shli", "shli"),
    "shift_right": ("", "shrsi", "shrui"),
    "shift_right_logical": ("", "shrui", "shrui"),
    "select": ("select", "select", "select"),
}
# The numbers of arith's predicates. `ne` alone is true for NaN.
_PREDICATES = {
    "eq": (1, 0, 0), "ne": (13, 1, 1), "lt": (4, 2, 6), "le": (5, 3, 7), "gt": (2, 4, 8), "ge": (3, 5, 9),
}  # fmt: skip
_SAME_NAME = "atan2 ceil cos erf exp expm1 floor log log1p rsqrt sin sqrt tan tanh"
_MATH = {name: name for name in _SAME_NAME.split()} | {
    "plain_power": "powf",
    "round": "roundeven",
    SMALL_SINE.name: "sin",
}
COMBINERS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def _kind(dtype: DType) -> int:
    return 0 if dtype.is_float else 2 if dtype in _UNSIGNED else 1


def _arith(names: tuple[str, str, str], e: Emitter, dtype: DType, *operands: mlir.Value) -> mlir.Value:
    return e.arith(names[_kind(dtype)], *operands)


def _compare(
    predicates: tuple[int, int, int], e: Emitter, dtype: DType, left: mlir.Value, right: mlir.Value
) -> mlir.Value:
    name, predicate = "arith.cmpf" if dtype.is_float else "arith.cmpi", predicates[_kind(dtype)]
    return e.builder.value(
        name, e.builder.element(DType.BOOL), left, right, predicate=e.builder.integer(predicate)
    )


def _math(name: str, e: Emitter, dtype: DType, *operands: mlir.Value, **_: ir.Attribute) -> mlir.Value:
    wide = [convert(e, dtype, operand, dtype.accumulator) for operand in operands]
    return convert(e, dtype.accumulator, e.builder.value(f"math.{name}", wide[0].type, *wide), dtype)


_MATH_DTYPES = ir.OpTable(
    # IREE takes these from the C library only for float64.
    dict.fromkeys(("atan2", "tan"), frozenset({DType.F64})),
    # For float64, IREE lacks erf, and the other two are inexact near zero.
    dict.fromkeys(("erf", "expm1", "log1p"), frozenset(DType) - {DType.F64}),
)

for _name, _operations in _ARITH.items():
    SCALARS[_name] = functools.partial(_arith, _operations)
for _name, _predicates in _PREDICATES.items():
    SCALARS[_name] = functools.partial(_compare, _predicates)
for _name, _function in _MATH.items():
    SCALARS(_name, dtypes=_MATH_DTYPES.get(_name))(functools.partial(_math, _function))


@SCALARS("neg")
def _neg(e: Emitter, dtype: DType, x: mlir.Value) -> mlir.Value:
    return e.arith("negf", x) if dtype.is_float else e.arith("subi", e.scalar(0, dtype), x)


@SCALARS("abs")
def _abs(e: Emitter, dtype: DType, x: mlir.Value) -> mlir.Value:
    return (
        x
        if dtype in _UNSIGNED
        else e.builder.value("math.absf" if dtype.is_float else "math.absi", x.type, x)
    )


@SCALARS("not")
def _not(e: Emitter, dtype: DType, x: mlir.Value) -> mlir.Value:
    return e.arith("xori", x, e.scalar(1 if dtype is DType.BOOL else -1, dtype))


@SCALARS("bitcast")
def _bitcast(e: Emitter, source: DType, x: mlir.Value, dtype: DType) -> mlir.Value:
    type = e.builder.element(dtype)
    return x if type == x.type else e.builder.value("arith.bitcast", type, x)


@SCALARS("convert")
def convert(e: Emitter, source: DType, x: mlir.Value, dtype: DType) -> mlir.Value:
    type = e.builder.element(dtype)
    if type == x.type:
        return x
    if dtype is DType.BOOL:
        return SCALARS["ne"].emit(e, source, x, e.scalar(0, source))
    if source.is_half and dtype is not DType.F32:
        return convert(e, DType.F32, convert(e, source, x, DType.F32), dtype)
    if source.is_float and dtype.is_integer and dtype.bits < 32:  # Wraps, as in PyTorch.
        return convert(e, DType.I32, convert(e, source, x, DType.I32), dtype)
    if source.is_float:
        name = "fptosi" if dtype.is_integer else "extf" if dtype.bits > source.bits else "truncf"
    elif dtype.is_float:
        name = "uitofp" if source in _UNSIGNED else "sitofp"
    else:
        name = "trunci" if dtype.bits < source.bits else "extui" if source in _UNSIGNED else "extsi"
    return e.builder.value(f"arith.{name}", type, x)


def combine(e: Emitter, how: str, dtype: DType, old: mlir.Value, new: mlir.Value) -> mlir.Value:
    return SCALARS[COMBINERS[how]].emit(e, dtype, old, new)
