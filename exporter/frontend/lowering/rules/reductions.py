"""Sums, extremes and moments over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.promotion import numeric, widen
from exporter.frontend.lowering.registry import aten, prims, rule, widened
from exporter.frontend.lowering.validation import require_elements, with_elements
from exporter.ir import DType, TensorType, Value

Dims = Sequence[int] | int | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """PyTorch takes no axes to mean all, and lets a scalar name an axis that it does not have."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dims: Dims = None, keepdim: bool = False, *, out: TensorType) -> Value:
        if reduce in (ir.reduce_max, ir.reduce_min):
            require_elements(x, axes_of(x, dims))
        result = reduce(numeric(widen(ir.convert(x, out.dtype))), axes_of(x, dims), keepdim)
        return ir.convert(result, out.dtype)

    return lower


rule(aten.sum)(_reduction(ir.reduce_sum))
rule(aten.prod)(_reduction(ir.reduce_prod))
rule(aten.mean)(_reduction(ir.reduce_mean))
rule(aten.amax, aten.max.default)(_reduction(ir.reduce_max))
rule(aten.amin, aten.min.default)(_reduction(ir.reduce_min))


def _exact_axes(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dims: Sequence[int], *, output_dtype: DType | None) -> Value:
        if reduce in (ir.reduce_max, ir.reduce_min):
            require_elements(x, dims)
        return reduce(numeric(x), dims)

    return lower


for _name, _reduce in {
    "sum": ir.reduce_sum,
    "prod": ir.reduce_prod,
    "amax": ir.reduce_max,
    "amin": ir.reduce_min,
}.items():
    widened(getattr(prims, _name))(_exact_axes(_reduce))


def _truth(reduce: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dims=None, keepdim=False: reduce(x, [] if dims == [] else axes_of(x, dims), keepdim)


widened(aten.any)(_truth(ir.reduce_any))
widened(aten.all)(_truth(ir.reduce_all))
rule(aten._is_any_true)(lambda x: ir.reduce_any(ir.flatten(x), 0))
rule(aten._is_all_true)(lambda x: ir.reduce_all(ir.flatten(x), 0))


def _position(find: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lower(x: Value, dim: int | None, _: bool, *, out: TensorType) -> Value:
        x, axis = (ir.flatten(x), 0) if dim is None or not x.rank else (x, dim)
        return ir.reshape(find(with_elements(numeric(widen(x)), axis), axis), out.shape)

    return lower


def _extreme_and_position(reduce: Callable[..., Value], find: Callable[..., Value]) -> Callable[..., Any]:
    def lower(x: Value, dim: int, keepdim: bool, *, out: list[TensorType]) -> Any:
        return _reduction(reduce)(x, dim, keepdim, out=out[0]), _position(find)(x, dim, keepdim, out=out[1])

    return lower


rule(aten.argmax)(_position(ir.argmax))
rule(aten.argmin)(_position(ir.argmin))
rule(aten.max.dim)(_extreme_and_position(ir.reduce_max, ir.argmax))
rule(aten.min.dim)(_extreme_and_position(ir.reduce_min, ir.argmin))


@widened(aten.var_mean.correction)
def var_mean(x: Value, dims: Dims, *, correction: Any, keepdim: bool = False) -> tuple[Value, Value]:
    axes = axes_of(x, dims)
    centred = x - ir.reduce_mean(x, axes, keepdims=True)
    count = ir.constant(ir.product(x.shape[axis] for axis in axes), x.dtype)
    freedom = ir.maximum(count - (1 if correction is None else correction), 0)
    return ir.reduce_sum(centred * centred, axes, keepdim) / freedom, ir.reduce_mean(x, axes, keepdim)


@widened(aten.var.correction)
def var(x: Value, dims: Dims, *, correction: Any, keepdim: bool) -> Value:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@widened(aten.std_mean.correction)
def std_mean(x: Value, dims: Dims, *, correction: Any, keepdim: bool = False) -> tuple[Value, Value]:
    # PyTorch squares in float64. A power of two keeps the squares in range here, and changes no digit.
    axes = axes_of(x, dims)
    peak = ir.reduce_max(ir.abs_(x), axes, keepdims=True)
    scale = ir.select(peak > 2.0**40, 2.0**-80, ir.select(peak < 2.0**-40, 2.0**80, ir.full_like(peak, 1)))
    deviation = ir.sqrt(var(x * scale, dims, correction=correction, keepdim=keepdim))
    return deviation / ir.reshape(scale, deviation.shape), ir.reduce_mean(x, axes, keepdim)


@widened(aten.std.correction)
def std(x: Value, dims: Dims, *, correction: Any, keepdim: bool) -> Value:
    return std_mean(x, dims, correction=correction, keepdim=keepdim)[0]
