"""The fused operator with which quantisation-aware training follows a tensor's range and rounds it."""

from __future__ import annotations

from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, rule
from exporter.ir import DType, Value

from .quantization import fake_quantize

_SMALLEST_SCALE = 6.1e-5


def _parameters(least: Value, most: Value, low: int, high: int, symmetric: bool) -> tuple[Value, Value]:
    """The scale and the zero point of a grid that spans the range, and has a level for 0."""
    least, most, half = ir.minimum(least, 0), ir.maximum(most, 0), (high - low) // 2
    is_centred = (least < 0) & (most > 0) & symmetric
    scale = ir.select(is_centred, ir.maximum(least / -(half + 1), most / half), (most - least) / (high - low))
    scale = ir.select(ir.is_inf(1 / scale), 0.1, scale)
    below, above = -least / scale, most / scale
    # It is counted from the end that gives the smaller error.
    zero = ir.select(abs(low) + below < abs(high) + above, low + below, high - above)
    zero = ir.round_(ir.select(is_centred, (low + high) / 2, zero))
    return ir.maximum(scale, _SMALLEST_SCALE), ir.convert(ir.clamp(zero, low, high), DType.I32)


@rule(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observe_and_round(
    x: Value, observes: Value, rounds: Value, least: Value, most: Value, scale: Value, zero: Value,
    momentum: float, low: int, high: int, axis: int, per_row: bool = False, symmetric: bool = False,
) -> Any:  # fmt: skip
    if 0 in least.shape:
        raise ir.Inexpressible("the observer has seen nothing yet; run the model once before exporting it")
    observes, rounds = (ir.ne(ir.reshape(switch, ()), 0) for switch in (observes, rounds))
    others = [each for each in range(x.rank) if not per_row or each != axis % x.rank]

    def averaged(old: Value, now: Value) -> Value:
        now = ir.reshape(ir.convert(now, old.dtype), old.shape)
        start = ir.select(ir.is_inf(old), now, old)
        return ir.select(observes, start + (now - start) * momentum, old)

    least, most = averaged(least, ir.reduce_min(x, others)), averaged(most, ir.reduce_max(x, others))
    step, point = _parameters(least, most, low, high, symmetric)
    shape = [1 if each in others else size for each, size in enumerate(x.shape)] if per_row else []
    wide = ir.convert(x, x.dtype.accumulator)
    result, passes = fake_quantize(wide, ir.reshape(step, shape), ir.reshape(point, shape), low, high)
    kept = [
        ir.select(rounds, ir.reshape(ir.convert(new, old.dtype), old.shape), old)
        for new, old in ((step, scale), (point, zero))
    ]
    return ir.select(rounds, ir.convert(result, x.dtype), x), passes | ~rounds, least, most, *kept
