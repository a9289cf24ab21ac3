"""Rules for elementwise operations. A truth value is 0.0 or 1.0."""

from __future__ import annotations

import math

from exporter import ir
from exporter.passes.fallbacks.weaker import ROUGH_COS, ROUGH_SIN, SMALL_SIN
from exporter.passes.folding import splat_of
from exporter.passes.rewrite import Rewritten
from exporter.targets.mlir import RuleTable

from .comparisons import broadcasting, compare, is_number, negation, plain_comparison, where
from .departures import COMPARED_NAN, LOST_NAN
from .emitter import Emitter, Tensor
from .integers import NOT_INTEGERS, NOT_SMALL_INTEGERS, WHOLE, is_exact_conversion

RULES = RuleTable()
_UNARY = {
    "abs": "Abs", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "logistic": "Sigmoid", "sqrt": "Sqrt", "tanh": "Tanh",
    SMALL_SIN.name: "Sin", ROUGH_SIN.name: "Sin", ROUGH_COS.name: "Cos",
}  # fmt: skip


def other_form(node: ir.Node) -> Rewritten:
    """Small whole powers, which the general form would take through a logarithm."""
    exponent = splat_of(node.inputs[1]) if node.is_a("pow") else None
    if exponent not in (2, 3, 4):
        return None
    x = node.inputs[0]
    return x * x * (1 if exponent == 2 else x if exponent == 3 else x * x)


def _finite(x: Tensor) -> float | None:
    return x.number if x.number is not None and math.isfinite(x.number) else None


@RULES(*_UNARY, dtypes=NOT_SMALL_INTEGERS)
def _unary(e: Emitter, node: ir.Node, x: Tensor) -> Tensor:
    return e.op(_UNARY[node.op.name], x.shape, x)


@RULES("gelu", when=lambda node: not node.attrs["approximate"])
def _gelu(e: Emitter, node: ir.Node, x: Tensor, approximate: bool) -> Tensor:
    return e.op("GELU", x.shape, x)


@RULES("convert", when=is_exact_conversion)
@RULES(WHOLE.name)
def _convert(e: Emitter, node: ir.Node, x: Tensor, dtype: ir.DType) -> Tensor:
    if dtype is ir.DType.BOOL:
        return compare(e, "ne", x, 0.0)
    if dtype.is_float and node.inputs[0].dtype.is_integer:  # A product of integers may be -0.0.
        return e.op("AddConst", x.shape, x, const_val=0.0)
    return x


@RULES("neg", dtypes=NOT_SMALL_INTEGERS)
def _neg(e: Emitter, node: ir.Node, x: Tensor) -> Tensor:
    return e.op("MulConst", x.shape, x, const_val=-1.0)


@RULES("not", dtypes=NOT_INTEGERS)
def _not(e: Emitter, node: ir.Node, x: Tensor) -> Tensor:
    return negation(e, x)


@RULES("add", "mul", dtypes=NOT_SMALL_INTEGERS)
@RULES("and", dtypes=NOT_INTEGERS)
def _commutative(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    kind = "Add" if node.is_a("add") else "Mul"
    if _finite(a) is not None or (a.source and not b.source):
        a, b = b, a
    if _finite(b) is not None:
        return e.op(f"{kind}Const", a.shape, a, const_val=b.number)
    return e.op(kind, a.shape, *broadcasting(a, b))


@RULES("sub", dtypes=NOT_SMALL_INTEGERS)
def _sub(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    if (number := _finite(b)) is not None:
        return e.op("AddConst", a.shape, a, const_val=-number)
    if (number := _finite(a)) is not None:
        return e.op("SubConst", a.shape, b, const_val=number, is_reverse=True)
    return e.op("Sub", a.shape, *broadcasting(a, b))


@RULES("div", dtypes=NOT_INTEGERS)
def _div(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    return e.op("Div", a.shape, *broadcasting(a, b))


@RULES("or", dtypes=NOT_INTEGERS)
def _or(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    return e.op("Max", a.shape, *broadcasting(a, b))


@RULES("maximum", "minimum")
def _extreme(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    if not (node.output.dtype.is_float and LOST_NAN.applies()):
        if node.is_a("maximum") and node.output.dtype.is_float and b.number == 0:
            return e.op("Relu", a.shape, a)
        return e.op("Max" if node.is_a("maximum") else "Min", a.shape, *broadcasting(a, b))
    if a.number is not None:
        a, b = b, a
    best = where(e, compare(e, "lt" if node.is_a("maximum") else "gt", a, b), b, a)
    return best if b.number is not None and not math.isnan(b.number) else where(e, is_number(e, b), best, b)


@RULES("eq", "ne", "lt", "le", "gt", "ge")
@RULES("xor", dtypes=NOT_INTEGERS)
def _compare(e: Emitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    name, dtype = node.op.name, node.inputs[0].dtype
    if dtype is ir.DType.BOOL:
        return e.op("Compare", a.shape, *broadcasting(a, b), mode="Equal" if node.is_a("eq") else "NotEqual")
    is_single = b.number is not None and (node.is_a("gt", "ge") or (node.is_a("eq", "ne") and b.number != 0))
    if dtype.is_float and not is_single and not COMPARED_NAN.applies():
        return plain_comparison(e, name, a, b if b.number is None else b.number)
    return compare(e, name, a, b, whole=dtype.is_integer)


@RULES("select")
def _select(e: Emitter, node: ir.Node, test: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return where(e, test, chosen, otherwise)
