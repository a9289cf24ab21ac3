"""torchvision's non-maximum suppression."""

from __future__ import annotations

from exporter import ir
from exporter.frontend.lowering.promotion import widen
from exporter.frontend.lowering.registry import rule
from exporter.ir import DType, Value


@rule("torchvision::nms")
def nms(boxes: Value, scores: Value, threshold: float) -> Value:
    """In the order of their scores, each box that is still kept drops the later ones that overlap it."""
    order = ir.sort(scores, 0, descending=True)[1]
    left, top, right, bottom = (ir.take(widen(boxes), order)[:, at] for at in range(4))
    areas, places = (right - left) * (bottom - top), ir.iota(order.shape[0])

    def drop_overlapping(at: Value, kept: Value) -> Value:
        def shared(low: Value, high: Value) -> Value:
            return ir.maximum(ir.minimum(high, ir.take(high, at)) - ir.maximum(low, ir.take(low, at)), 0)

        overlap = shared(left, right) * shared(top, bottom)
        is_close = overlap / (ir.take(areas, at) + areas - overlap) > threshold
        return kept & ~(is_close & (places > at) & ir.take(kept, at))

    (kept,) = ir.for_loop(order.shape[0], drop_overlapping, [ir.full(order.shape, True, DType.BOOL)])
    return ir.take(order, ir.nonzero(kept))
