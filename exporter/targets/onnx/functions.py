"""Recognises the formulas of the elementwise functions that ONNX has an operator for."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable

import numpy as np

from exporter import ir
from exporter.ir import DType, Trait, Value
from exporter.ir.ops import formulas
from exporter.passes.checks.departures import SAFE_OPERANDS
from exporter.passes.folding import known_value, splat_of
from exporter.passes.patterns import Formula, Matcher, Uses, operands_of, substitute, template
from exporter.passes.rewrite import Replacement

from .departures import INFINITE_SLOPES

# By the name of the operation that a formula ends with. Longer formulas come first.
_MATCHERS: dict[str, list[Matcher]] = {}


def _function(
    name: str,
    formula: Formula,
    tensors: int = 1,
    *,
    when: Callable[..., bool] = lambda *operands, **numbers: True,
    on_integers: bool = False,
    gives_bool: bool = False,
) -> ir.Op:
    """The formula's parameters after its `tensors` must be numbers, and become attributes."""
    attributes = list(inspect.signature(formula).parameters)[tensors:]

    def expand(*operands: Value, **numbers: float) -> Value:
        result = formula(*(ir.convert(x, x.dtype.accumulator) for x in operands), **numbers)
        return result if gives_bool else ir.convert(result, operands[0].dtype)

    op = ir.Op(
        f"onnx.{name}",
        lambda x, *_, **numbers: ir.TensorType(x.shape, DType.BOOL) if gives_bool else x,
        expand=expand,
        traits={Trait.COMPOSITE, Trait.ELEMENTWISE},
        internal=True,
    )

    def match(node: ir.Node, uses: Uses) -> Replacement | None:
        dtype = (node.inputs[0] if gives_bool else node.output).dtype
        if not (dtype.is_integer if on_integers else dtype.is_float):
            return None
        if (found := operands_of(formula, node.output, dtype)) is None:
            return None
        numbers = dict(zip(attributes, map(splat_of, found[tensors:]), strict=True))
        if None in numbers.values() or not when(*found[:tensors], **numbers):
            return None
        return functools.partial(op, **numbers), found[:tensors]

    last = template(formula, DType.I32 if on_integers else DType.F32).nodes[-1]
    _MATCHERS.setdefault(last.op.name, []).append(match)
    return op


def find_functions(graph: ir.Graph) -> ir.Graph:
    return substitute(graph, _MATCHERS)


def _softplus(x: Value) -> Value:
    return ir.select(x > 20, x, ir.log1p(ir.exp(x)))


def _is_plain_prelu(x: Value, slope: Value) -> bool:
    if x.made_by("broadcast"):
        return False
    repeated = slope.made_by("broadcast")
    slopes = known_value(repeated.inputs[0] if repeated else slope)
    return (slopes is not None and bool(np.isfinite(slopes).all())) or not INFINITE_SLOPES.applies()


def _is_finite(x: Value, alpha: float) -> bool:
    return math.isfinite(alpha)


def _is_interval(x: Value, low: float, high: float) -> bool:
    return -math.inf < low <= high < math.inf


def _is_safe_modulo(x: Value, divisor: Value) -> bool:
    """Any other divisor must stay in a `rem`, which a later pass makes safe."""
    return splat_of(divisor) not in (None, 0, -1) or not SAFE_OPERANDS.applies()


HARD_SWISH = _function("HardSwish", lambda x: x * ir.clamp(x + 3, 0, 6) / 6)
HARD_SIGMOID = _function("HardSigmoid", lambda x: ir.clamp(x + 3, 0, 6) / 6)
SOFTSIGN = _function("Softsign", lambda x: x / (ir.abs_(x) + 1))
CLIP = _function("Clip", lambda x, low, high: ir.clamp(x, low, high), when=_is_interval)
RELU = _function("Relu", lambda x: ir.maximum(x, 0))
UNIT_ELU = _function("UnitElu", lambda x: ir.select(x > 0, x, ir.expm1(x)))
ELU = _function("Elu", lambda x, alpha: ir.select(x > 0, x, ir.expm1(x) * alpha), when=_is_finite)
LEAKY_RELU = _function("LeakyRelu", lambda x, alpha: ir.select(x > 0, x, x * alpha), when=_is_finite)
PRELU = _function("PRelu", lambda x, slope: ir.select(x > 0, x, x * slope), 2, when=_is_plain_prelu)
SOFTPLUS = _function("Softplus", _softplus)
MISH = _function("Mish", lambda x: x * ir.tanh(_softplus(x)))
SILU = _function("Silu", lambda x: x * ir.logistic(x))
SIGN = _function("Sign", lambda x: ir.convert(x > 0, x.dtype) - ir.convert(x < 0, x.dtype))
IS_INF = _function("IsInf", ir.is_inf, gives_bool=True)
MODULO = _function("Mod", ir.modulo, 2, when=_is_safe_modulo, on_integers=True)
TRANSCENDENTAL = {
    name: _function(name, getattr(formulas, name.lower()))
    for name in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
}
