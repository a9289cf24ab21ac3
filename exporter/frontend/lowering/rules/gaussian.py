"""The error function's relatives: its scaled complement, and the inverses."""

from __future__ import annotations

import math

from exporter import ir
from exporter.frontend.lowering.fitting import piecewise, special
from exporter.frontend.lowering.registry import aten, pointwise, prims
from exporter.ir import Value
from exporter.ir.ops.formulas import odd

# Within this distance of a probability of one half, the quantile is nearly linear.
_CENTRE = 0.35
_TAIL_EDGES = tuple(math.log(edge) for edge in (1.3, 2.5, 6, 27.3))


def _scaled_erfcx(t: float) -> float:
    return float(special("erfcx", 3 / t - 3)) / t


@pointwise(aten.special_erfcx, prims.erfcx)
def erfcx(x: Value) -> Value:
    t = 3 / (ir.abs_(x) + 3)
    positive = t * piecewise(t, _scaled_erfcx, (0.0, 0.5, 1.0))
    return ir.select(x < 0, ir.exp(x * x) * 2 - positive, positive)


def _central_slope(square: float) -> float:
    return float(special("erfinv", 2 * math.sqrt(square))) * math.sqrt(2 / square)


def _tail_slope(log_depth: float) -> float:
    depth = math.exp(log_depth)
    return -float(special("ndtri_exp", -depth * depth)) / depth


def _normal_quantile(offset: Value, tail: Value) -> Value:
    """Takes the probability's offset from one half and its distance from 0 or 1, so that both are exact."""
    central = offset * ir.approximate(offset * offset, _central_slope, 0.0, _CENTRE**2)
    depth = ir.sqrt(-ir.log(tail))
    far = ir.select(ir.eq(tail, 0), math.inf, depth * piecewise(ir.log(depth), _tail_slope, _TAIL_EDGES))
    return ir.select(ir.abs_(offset) < _CENTRE, central, odd(offset, far))


@pointwise(aten.special_ndtri, prims.ndtri)
def ndtri(p: Value) -> Value:
    return _normal_quantile(p - 0.5, ir.minimum(p, 1 - p))


@pointwise(aten.erfinv, prims.erf_inv)
def erfinv(x: Value) -> Value:
    return _normal_quantile(x * 0.5, (1 - ir.abs_(x)) * 0.5) * math.sqrt(0.5)
