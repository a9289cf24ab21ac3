"""Layer, group and batch normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Size, TensorType, Value
from exporter.ir.ops.layers import by_group


def _or_filled(x: Value | None, shape: Sequence[Size], fill: float, like: Value) -> Value:
    return ir.full(shape, fill, like.dtype) if x is None else ir.convert(x, like.dtype)


def _input_grad(grad: Value, unit: Value, inverse_deviation: Value, axes: Sequence[int]) -> Value:
    """The gradient through standardising over `axes`, where `unit` is the standardised input."""
    mean, slope = (ir.reduce_mean(term, axes, keepdims=True) for term in (grad, grad * unit))
    return (grad - mean - unit * slope) * inverse_deviation


def _only(wanted: Sequence[bool], *results: Value) -> list[Value | None]:
    return [result if keep else None for result, keep in zip(results, wanted, strict=True)]


@widened(aten.native_layer_norm)
def layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, epsilon: float
) -> Any:
    mean, variance = ir.moments(x, range(x.rank - len(shape), x.rank))
    result = ir.layer_norm(x, _or_filled(weight, shape, 1, x), _or_filled(bias, shape, 0, x), epsilon)
    return result, ir.full_like(mean, 0) if 0 in shape else mean, ir.rsqrt(variance + epsilon)


@widened(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Value, x: Value, shape: Any, mean: Value, inverse: Value, weight: Value | None, _: Any, wanted: Any
) -> Any:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    unit = (x - mean) * inverse
    for_input = _input_grad(grad * _or_filled(weight, (), 1, x), unit, inverse, inner)
    return _only(wanted, for_input, ir.reduce_sum(grad * unit, outer), ir.reduce_sum(grad, outer))


def _per_channel(vector: Value | None, x: Value, fill: float = 1) -> Value:
    return ir.along(_or_filled(vector, x.shape[1:2], fill, x), 1, x.rank)


def _other_axes(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@widened(aten.native_group_norm)
def group_norm(x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    groups, epsilon = rest[-2:]
    mean, variance = ir.moments(by_group(x, groups), 2)
    scale, shift = _or_filled(weight, x.shape[1:2], 1, x), _or_filled(bias, x.shape[1:2], 0, x)
    inverse = ir.rsqrt(variance + epsilon)
    return ir.group_norm(x, scale, shift, groups, epsilon), ir.squeeze(mean, 2), ir.squeeze(inverse, 2)


@widened(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Value, x: Value, mean: Value, inverse: Value, weight: Value | None, *rest: Any
) -> Any:
    groups, wanted = rest[-2:]
    unit = (by_group(x, groups) - mean[..., None]) * inverse[..., None]
    for_input = _input_grad(by_group(grad * _per_channel(weight, x), groups), unit, inverse[..., None], [2])
    for_weight = ir.reduce_sum(grad * ir.reshape(unit, x.shape), _other_axes(x))
    return _only(wanted, ir.reshape(for_input, x.shape), for_weight, ir.reduce_sum(grad, _other_axes(x)))


@widened(aten._native_batch_norm_legit_functional)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    *,
    out: list[TensorType],
) -> Any:
    scale, shift = _or_filled(weight, x.shape[1:2], 1, x), _or_filled(bias, x.shape[1:2], 0, x)
    if not training:
        unused = [ir.full(result.shape, 0, result.dtype) for result in out[1:3]]
        result = ir.batch_norm(x, scale, shift, running_mean, running_variance, epsilon)
        return [result, *unused, running_mean, running_variance][: len(out)]
    mean, variance = (ir.flatten(moment) for moment in ir.moments(x, _other_axes(x)))
    results = [ir.batch_norm(x, scale, shift, mean, variance, epsilon), mean, ir.rsqrt(variance + epsilon)]
    if len(out) == len(results):
        return results
    count = ir.constant(ir.product(x.shape[axis] for axis in _other_axes(x)), x.dtype)
    pairs = ((running_mean, mean), (running_variance, variance * (count / (count - 1))))
    return [*results, *(old * (1 - momentum) + new * momentum for old, new in pairs)]


@widened(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Value, weight: Any, bias: Any, *rest: Any, out: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest, out=out)


@widened(aten._native_batch_norm_legit_no_training)
def batch_norm_inference(
    x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *rest: Any, out: Any
) -> Any:
    return batch_norm(x, weight, bias, mean, variance, False, *rest, out=out)


@widened(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    inverse: Value,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> Any:
    if not training:
        mean, inverse = running_mean, ir.rsqrt(running_variance + epsilon)
    axes = _other_axes(x)
    unit = (x - _per_channel(mean, x)) * _per_channel(inverse, x)
    for_weight, for_bias = ir.reduce_sum(grad * unit, axes), ir.reduce_sum(grad, axes)
    if training:
        count = ir.product(x.shape[axis] for axis in axes)
        grad = grad - _per_channel(for_bias / count, x) - unit * _per_channel(for_weight / count, x)
    return _only(wanted, grad * (_per_channel(inverse, x) * _per_channel(weight, x)), for_weight, for_bias)


def _all_but(x: Value, dim: int) -> list[int]:
    return [axis for axis in range(x.rank) if axis != dim % x.rank]


@widened(aten._weight_norm_interface.default)
def weight_norm(direction: Value, length: Value, dim: int, *, out: list[TensorType]) -> Any:
    norm = ir.sqrt(ir.reduce_sum(direction * direction, _all_but(direction, dim), keepdims=True))
    return direction * (ir.reshape(length, norm.shape) / norm), ir.reshape(norm, out[1].shape)


@widened(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Value, direction: Value, length: Value, norm: Value, dim: int) -> Any:
    norm = ir.along(ir.flatten(norm), dim, grad.rank)
    unit = direction / norm
    along = ir.reduce_sum(grad * unit, _all_but(grad, dim), keepdims=True)
    return (grad - unit * along) * (ir.reshape(length, norm.shape) / norm), ir.reshape(along, length.shape)
