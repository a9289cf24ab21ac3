"""The losses whose decompositions in PyTorch lose digits that eager keeps, or checks that eager makes."""

from __future__ import annotations

from types import NotImplementedType

from exporter import ir
from exporter.frontend.lowering.registry import aten, rule, widened
from exporter.ir import Value

_MEAN = 1


@widened(aten.soft_margin_loss_backward.default)
def soft_margin_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    target = ir.convert(target, x.dtype)
    odds = ir.exp(-target * x)
    slope = -target * odds / (odds + 1) * grad
    return slope / x.numel if reduction == _MEAN else slope


@rule(aten.binary_cross_entropy.default)
def check_probabilities(x: Value, target: Value, *_: object) -> NotImplementedType:
    """PyTorch's decomposition then computes the loss."""
    for name, operand in (("an input", x), ("a target", target)):
        ir.require((operand >= 0) & (operand <= 1), f"{name} of binary_cross_entropy is not between 0 and 1")
    return NotImplemented
