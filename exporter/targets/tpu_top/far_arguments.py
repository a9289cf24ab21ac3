"""Forms for the arguments at which the chip's own division, sine and cosine go wrong."""

from __future__ import annotations

from exporter import ir
from exporter.passes.fallbacks import angles
from exporter.passes.fallbacks.division import HUGE_DIVISORS, rescaled
from exporter.passes.fallbacks.weaker import ROUGH_COS, ROUGH_SIN
from exporter.passes.folding import splat_of
from exporter.passes.rewrite import Rewritten

_LARGEST_ROUGH_ANGLE = 16


def quotient(node: ir.Node) -> Rewritten:
    """A rewrite rule. The chip divides by way of a reciprocal, which vanishes for a huge divisor."""
    if not node.is_a("div") or not node.output.dtype.is_float:
        return None
    a, b = node.inputs
    is_safe = splat_of(a) == 1 or 1e-30 < abs(splat_of(b) or 0) < 1e30
    return None if is_safe or not HUGE_DIVISORS.applies() else ir.div(*rescaled(a, b))


def wave(node: ir.Node) -> Rewritten:
    """A rewrite rule for `sin` and `cos`."""
    if not node.is_a("sin", "cos"):
        return None
    (x,), is_cosine = node.inputs, node.is_a("cos")
    rough = ROUGH_COS if is_cosine else ROUGH_SIN
    if not angles.LARGE_ANGLES.applies():
        return rough(x)
    if (reduced := angles.sine(x, quarter_turns=int(is_cosine))) is None:
        return None
    # The module may be compiled for a half type, which has too few digits for the reduction.
    size = ir.abs_(x)
    has_all_digits = size + size * 2.0**-20 > size
    is_far = (size > _LARGEST_ROUGH_ANGLE) & has_all_digits
    return ir.select(is_far, reduced, rough(x))
