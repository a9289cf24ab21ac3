"""The losses whose decompositions in PyTorch lose digits that eager keeps."""

from __future__ import annotations

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Value

_MEAN = 1


@widened(aten.soft_margin_loss_backward.default)
def soft_margin_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    target = ir.convert(target, x.dtype)
    odds = ir.exp(-target * x)
    slope = -target * odds / (odds + 1) * grad
    return slope / x.numel if reduction == _MEAN else slope
