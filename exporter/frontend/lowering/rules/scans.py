"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import DType, TensorType, Value

from .scattering import identity_among
from .transcendental import logaddexp


@widened(aten.cumsum)
def cumsum(x: Value, dim: int, *, out: TensorType) -> Value:
    x = numeric(widen(ir.convert(x, out.dtype)))
    return ir.cumsum(x, dim) if x.rank else x


@widened(aten.cumprod)
def cumprod(x: Value, dim: int, *, out: TensorType) -> Value:
    x = numeric(ir.convert(x, out.dtype))
    # As in PyTorch. In float32, the product of a stretch could overflow where no running product does.
    x = ir.convert(x, DType.F64) if x.dtype.is_float else x
    return ir.prefix_scan(lambda a, b: [a * b], [x], [1], dim)[0] if x.rank else x


@widened(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(x: Value, dim: int) -> Value:
    return ir.prefix_scan(lambda a, b: [logaddexp(a, b)], [x], [-math.inf], dim)[0] if x.rank else x


def _running_extreme(largest: bool) -> Callable[..., Any]:
    def combine(best: Value, place: Value, later: Value, later_place: Value) -> list[Value]:
        wins = (later >= best if largest else later <= best) | ir.is_nan(later)
        return [ir.select(wins, later, best), ir.select(wins, later_place, place)]

    def lower(x: Value, dim: int) -> Any:
        if not x.rank:
            return x, ir.constant(0, DType.I64)
        x, places = numeric(x), ir.broadcast(ir.positions(x.shape, dim), x.shape)
        return ir.prefix_scan(combine, [x, places], [identity_among("max" if largest else "min", x), 0], dim)

    return lower


widened(aten.cummax.default)(_running_extreme(largest=True))
widened(aten.cummin.default)(_running_extreme(largest=False))
