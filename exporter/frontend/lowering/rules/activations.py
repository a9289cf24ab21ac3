"""Activations and softmax, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from exporter import ir
from exporter.frontend.lowering.promotion import widen
from exporter.frontend.lowering.registry import aten, pointwise, widened
from exporter.ir import TensorType, Value


@pointwise(aten.relu)
def relu(x: Value) -> Value:
    return ir.maximum(x, 0)


@pointwise(aten.threshold_backward)
def threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return ir.select(x <= threshold, 0, grad)


@pointwise(aten.hardtanh)
def hardtanh(x: Value, low: Value, high: Value) -> Value:
    return ir.clamp(x, low, high)


@pointwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    # Eager's kernel takes its sixth in float32, whatever the dtype.
    return ir.select((x > -3) & (x < 3), grad * float(np.float32(1 / 6)), 0)


@pointwise(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    return ir.gelu(x, approximate == "tanh")


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        gain = math.sqrt(2 / math.pi)
        curve = ir.tanh((x + x * x * x * 0.044715) * gain)
        slope = (x * x * (3 * 0.044715) + 1) * gain
        return grad * ((curve + 1) * 0.5 + x * 0.5 * (1 - curve * curve) * slope)
    density = ir.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * ((ir.erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * density)


@pointwise(aten.silu)
def silu(x: Value) -> Value:
    return x * ir.logistic(x)


@pointwise(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = ir.logistic(x)
    return grad * gate * (x * (1 - gate) + 1)


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Value, result: Value) -> Value:
    return grad * (1 - result * result)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Value, result: Value) -> Value:
    return grad * (1 - result) * result


def _along_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lower(x: Value, dim: int, _: Any, *, out: TensorType) -> Value:
        x = widen(ir.convert(x, out.dtype))
        return ir.reshape(function(x if x.rank else x[None], dim), out.shape)

    return lower


widened(aten._softmax)(_along_axis(ir.softmax))
widened(aten._log_softmax)(_along_axis(ir.log_softmax))
widened(aten._safe_softmax)(_along_axis(ir.masked_softmax))


def _total(x: Value, dim: int) -> Value:
    return ir.reduce_sum(x, dim if x.rank else None, keepdims=True)


@widened(aten._softmax_backward_data)
def softmax_backward(grad: Value, result: Value, dim: int, _: Any = None) -> Value:
    return (grad - _total(grad * result, dim)) * result


@widened(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Value, result: Value, dim: int, _: Any) -> Value:
    return grad - ir.exp(result) * _total(grad, dim)


@pointwise(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Value, x: Value, limit: Value) -> Value:
    return ir.select(ir.abs_(x) <= limit, 0, grad)
