"""Padding with a tensor's own edges, and its gradients. Negative amounts crop afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from exporter import ir
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.ir import Size, Value


def _by_axis(x: Value, amounts: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
    return zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False)


def _pad(reflect: bool) -> Callable[..., Value]:
    def lower(x: Value, amounts: Sequence[Size]) -> Value:
        lows, highs = ([*[0] * (x.rank - len(side)), *side[::-1]] for side in (amounts[::2], amounts[1::2]))
        x = ir.pad_edges(x, [ir.smax(low, 0) for low in lows], [ir.smax(high, 0) for high in highs], reflect)
        return ir.pad(x, [ir.smin(low, 0) for low in lows], [ir.smin(high, 0) for high in highs], 0)

    return lower


def _pad_backward(reflect: bool) -> Callable[..., Value]:
    def lower(grad: Value, x: Value, amounts: Sequence[Size]) -> Value:
        for axis, low, high in _by_axis(x, amounts):
            size, before, after = x.shape[axis], ir.smax(low, 0), ir.smax(high, 0)
            whole = ir.pad_axis(grad, axis, before - low, after - high)
            grad = ir.slice_axis(whole, axis, before, before + size)
            margins = ((0, before, 1, 0), (before + size, after, size - 1 - after, size - 1))
            for start, count, mirrored, edge in margins:
                if count != 0:
                    part = ir.slice_axis(whole, axis, start, start + count)
                    part = ir.reverse(part, [axis]) if reflect else ir.reduce_sum(part, axis, keepdims=True)
                    place = mirrored if reflect else edge
                    grad = grad + ir.pad_axis(part, axis, place, size - place - part.shape[axis])
        return grad

    return lower


for _kind in ("reflection", "replication"):
    for _spatial in (1, 2, 3):
        rule(getattr(aten, f"{_kind}_pad{_spatial}d"))(_pad(_kind == "reflection"))
        widened(getattr(aten, f"{_kind}_pad{_spatial}d_backward"))(_pad_backward(_kind == "reflection"))
