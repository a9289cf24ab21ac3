"""Quotients, remainders and square roots from a reciprocal and a reciprocal square root.

The short forms are off by a rounding or two. That matters where a result is then rounded or compared:
41 * (1 / 41) is below 1. There, an exact residual corrects them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

from exporter import ir
from exporter.departures import ExactnessRule
from exporter.ir import DType, Trait, Value

from ..folding import splat_of
from ..rewrite import Replacement, replace
from .weaker import RECIPROCAL

HUGE_DIVISORS = ExactnessRule(
    "huge-divisors",
    "TOSA and Sophgo's chips divide by way of a reciprocal, which vanishes or overflows for far divisors.",
    "Both operands scaled by a power of two.",
    "a quotient is wrong if the divisor's reciprocal is not a normal number",
    needs={
        "tosa": ["tosa.abs", "tosa.greater", "tosa.select"],
        "tpu-top": ["top.Abs", "top.CompareConst", "top.Where", "top.Mul"],
    },
)
SHARP_QUOTIENTS = ExactnessRule(
    "sharp-quotients",
    "A quotient or a root that is made from a reciprocal is off by a rounding or two.",
    "A correction by the exact residual, where the result reaches a rounding or a comparison.",
    "`floor(41 / 41)` may be 0, and a quotient may compare otherwise",
    needs={"tosa": ["tosa.abs", "tosa.greater", "tosa.select", "tosa.sub", "tosa.add", "tosa.logical_and"]},
)
# Like comparisons, these can turn an error in the last bit into a whole step.
_ROUNDINGS = ir.op_names("floor", "ceil", "round", "rem")
# A remainder takes this many bits off the quotient at a time, until float32's whole range is covered.
_QUOTIENT_BITS, _TURNS = 20, 14


def _halves(x: Value) -> tuple[Value, Value]:
    """Two parts of 12 bits each, so that the product of any two parts is exact (Veltkamp's split)."""
    spread = x * 4097
    high = spread - (spread - x)
    return high, x - high


def _less_product(x: Value, left: tuple[Value, Value], right: tuple[Value, Value]) -> Value:
    """x - left * right without a rounding, where the two nearly cancel."""
    return x - left[0] * right[0] - left[0] * right[1] - left[1] * right[0] - left[1] * right[1]


def _corrected(estimate: Value, correction: Value) -> Value:
    size = ir.abs_(correction)
    return ir.select((size > 0) & (size < math.inf), estimate + correction, estimate)


def rescaled(a: Value, b: Value) -> tuple[Value, Value]:
    """Operands of the same quotient, where the divisor's reciprocal neither vanishes nor overflows.

    The dividend leaves the dtype's range only where the quotient does.
    """
    # A float64 that is still here will be narrowed to float32.
    span = int(min(b.dtype.finfo.maxexp, DType.F32.finfo.maxexp))
    edge, step = 2.0 ** (span // 2), 2.0 ** (span * 3 // 8)
    size = ir.abs_(b)
    scale = ir.select(size > edge, 1 / step, ir.select(size < 1 / edge, ir.full_like(b, step), 1))
    return a * scale, b * scale


def quotient(a: Value, b: Value) -> Value | None:
    if not a.dtype.is_float:
        return None
    if splat_of(a) != 1 and HUGE_DIVISORS.applies():
        a, b = rescaled(a, b)
    return a * RECIPROCAL(b)


def square_root(x: Value) -> Value:
    return RECIPROCAL(ir.rsqrt(x))


def _sharp_quotient(a: Value, b: Value) -> Value:
    a, b = rescaled(a, b)
    inverse = RECIPROCAL(b)
    estimate = a * inverse
    return _corrected(estimate, _less_product(a, _halves(estimate), _halves(b)) * inverse)


def _sharp_square_root(x: Value) -> Value:
    inverse = ir.rsqrt(x)
    estimate = RECIPROCAL(inverse)
    parts = _halves(estimate)
    return _corrected(estimate, _less_product(x, parts, parts) * (inverse * 0.5))


def remainder(a: Value, b: Value) -> Value | None:
    if a.dtype.is_integer:
        return a - a / b * b
    if a.dtype is not DType.F32:
        return None
    dividend, divisor = ir.abs_(a), ir.abs_(b)
    # Scaling by a power of two is exact. It keeps a split from overflowing, and a reciprocal from vanishing.
    shrink = ir.select(divisor > 2.0**100, ir.full_like(a, 2.0**-30), 1)
    left, size = dividend * shrink, divisor * shrink
    ladder = [(size, *_halves(size))]
    for _ in range(_TURNS - 1):
        ladder.append(tuple(part * 2.0**_QUOTIENT_BITS for part in ladder[-1]))  # type: ignore[arg-type]
    # A multiple that overshoots a huge dividend could overflow, so a sixteenth of that is reduced first.
    is_huge = left > 2.0**120
    left = ir.select(is_huge, left * (1 / 16), left)
    for rung in reversed(ladder):
        left = _less_multiple(left, *rung)
    left = _less_multiple(ir.select(is_huge, left * 16, left), *ladder[0])
    left = ir.select(left < 0, left + size, left)
    left = ir.select(divisor > 2.0**100, left * 2.0**30, left)
    result = ir.select((dividend < divisor), a, ir.select(a < 0, -left, left))
    return ir.select((dividend < math.inf) & (divisor > 0), result, math.nan)


def _less_multiple(x: Value, size: Value, high: Value, low: Value) -> Value:
    """x less the nearest multiple of `size`, whose halves are `high` and `low`."""
    count = ir.floor(x * RECIPROCAL(size) + 0.5)
    coarse = ir.floor(count * 2.0**-10 + 0.5) * 2.0**10
    return ir.select(size <= ir.abs_(x), _less_product(x, (coarse, count - coarse), (high, low)), x)


def _sharp_form(node: ir.Node) -> Callable[..., Value] | None:
    dtype = node.outputs[0].dtype
    if dtype.accumulator is not DType.F32:
        return None
    if node.is_a("reduce_mean"):
        count = node.inputs[0].numel // max(node.output.numel, 1)
        return lambda x: _sharp_quotient(*ir.broadcast_all(ir.reduce_sum(x, node.attrs["axes"]), _of(count)))
    if node.is_a("div") and abs(math.frexp(splat_of(node.inputs[1]) or 0)[0]) != 0.5:
        return _sharp_quotient
    return _sharp_square_root if node.is_a("sqrt") else None


def _of(count: ir.Size) -> Value:
    return ir.constant(count, DType.F32)


def sharpen(graph: ir.Graph, lacking: Collection[str]) -> ir.Graph:
    """Gives correctly rounded forms to the quotients and roots that reach a rounding or a comparison.

    `lacking` has those of "div" and "sqrt" that the target lacks for float32.
    """
    sharp: set[Value] = set()
    replacements: dict[ir.Node, Replacement] = {}
    for node in reversed(graph.nodes):
        name = node.op.name
        if node.regions:
            inner = {
                k: sharpen(attr, lacking) if isinstance(attr, ir.Graph) else attr
                for k, attr in node.attrs.items()
            }
            replacements[node] = functools.partial(node.op, **inner), node.inputs
        is_sharp = not sharp.isdisjoint(node.outputs)
        form = _sharp_form(node) if is_sharp else None
        if form and ("sqrt" if node.is_a("sqrt") else "div") in lacking and SHARP_QUOTIENTS.applies():
            replacements[node] = _in_float32(form), node.inputs
        steps = (
            name in _ROUNDINGS
            or node.has(Trait.COMPARISON)
            or (node.is_a("convert") and node.output.dtype.is_integer)
        )
        if node.has(Trait.COMPARISON) and node.inputs[0] is node.inputs[1]:  # A test for NaN.
            continue
        if steps or (is_sharp and (node.op.elementwise or node.has(Trait.MOVES_DATA))):
            sharp.update(value for value in node.inputs if value.dtype.is_float)
    return replace(graph, replacements) if replacements else graph


def _in_float32(form: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: ir.convert(form(*(ir.convert(x, DType.F32) for x in xs)), xs[0].dtype)
