"""Convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import TensorType, Value


def per_axis(items: Sequence[Any], x: Value) -> list[Any]:
    """A single item stands for every spatial axis."""
    return list(items) * (x.rank - 2) if len(items) == 1 else list(items)


class _Geometry:
    def __init__(self, x: Value, strides: Any, padding: Any, dilations: Any, groups: int) -> None:
        self.crop = [int(amount) for amount in per_axis(padding, x)]
        self.padding = [(amount, amount) for amount in self.crop]
        self.shared: dict[str, Any] = {
            "strides": [int(stride) for stride in per_axis(strides, x)],
            "dilations": [int(dilation) for dilation in per_axis(dilations, x)],
            "groups": int(groups),
        }

    def forward(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        return ir.conv(x, weight, bias, padding=self.padding, **self.shared)

    def transposed(self, x: Value, weight: Value, shape: ir.Shape, bias: Value | None = None) -> Value:
        return ir.conv_transpose(x, weight, bias, crop=self.crop, size=shape[2:], **self.shared)

    def weight_grad(self, x: Value, grad: Value, weight: Value) -> Value:
        return ir.conv_weight_grad(x, grad, kernel=weight.shape[2:], padding=self.padding, **self.shared)


@widened(aten.convolution)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Any,
    padding: Any,
    dilations: Any,
    transposed: bool,
    _: Any,
    groups: int,
    *,
    out: TensorType,
) -> Value:
    geometry = _Geometry(x, strides, padding, dilations, groups)
    return (
        geometry.transposed(x, weight, out.shape, bias) if transposed else geometry.forward(x, weight, bias)
    )


@widened(aten.convolution_backward)
def convolution_backward(
    grad: Value,
    x: Value,
    weight: Value,
    _: Any,
    strides: Any,
    padding: Any,
    dilations: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    geometry = _Geometry(x, strides, padding, dilations, groups)
    if 0 in grad.shape or 0 in x.shape:
        for_input, for_weight = ir.full_like(x, 0), ir.full_like(weight, 0)
    elif transposed:
        # An output padding of a stride or more, which a dilation allows, adds windows that no input made.
        whole = geometry.forward(grad, weight)
        for_input = ir.slice_(whole, [0] * x.rank, x.shape)
        extra = [have - want for have, want in zip(whole.shape, x.shape, strict=True)]
        for_weight = geometry.weight_grad(grad, ir.pad(x, [0] * x.rank, extra), weight)
    else:
        for_input, for_weight = (
            geometry.transposed(grad, weight, x.shape),
            geometry.weight_grad(x, grad, weight),
        )
    results = (for_input, for_weight, ir.reduce_sum(grad, [0, *range(2, grad.rank)]))
    return [result if keep else None for result, keep in zip(results, wanted, strict=True)]
