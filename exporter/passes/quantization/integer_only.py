"""Replaces all that lies between `dequantize` and `quantize` by integer arithmetic, as an NPU needs it.

Scales and biases must be constants. What has no integer form stays as it is.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from exporter import ir
from exporter.ir import DType, Trait, Value

from .. import fuse, optimize
from ..folding import known_value, splat_of
from ..rewrite import Rewritten, rewrite
from .finding import is_quantized
from .products import Levels, levels_of, product_of

_ALL_LEVELS = np.arange(-128, 128)
# The terms of a sum are brought to a common scale with this many more bits.
_SUM_BITS = 20


class _Grid(NamedTuple):
    """The int8 levels that a result is wanted in."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127

    def level(self, number: float) -> int:
        return int(np.clip(np.rint(number / self.scale) + self.zero, self.low, self.high))


class _NoIntegerForm(Exception):
    pass


def to_integers(graph: ir.Graph) -> ir.Graph:
    return optimize(rewrite(rewrite(fuse(graph), _signed), _between_levels)) if is_quantized(graph) else graph


def _signed(node: ir.Node) -> Rewritten:
    """An NPU has no uint8."""
    if node.is_a("dequantize") and node.inputs[0].dtype is DType.U8 and (levels := levels_of(node.output)):
        return ir.dequantize(levels.values, levels.scale, ir.constant(levels.zero, DType.I8))
    return None


def _between_levels(node: ir.Node) -> Rewritten:
    if not node.is_a("quantize") or node.output.dtype is not DType.I8 or not node.output.type.is_static:
        return None
    x, scale, zero = node.inputs[0], *map(splat_of, node.inputs[1:])
    if scale is None or zero is None or not 0 < scale < math.inf:
        return None
    try:
        return _on_grid(x, _Grid(scale, int(zero), node.attrs["low"], node.attrs["high"]))
    except _NoIntegerForm:
        return None


def _known(value: Value) -> np.ndarray:
    if (array := known_value(value)) is None:
        raise _NoIntegerForm
    return array.astype(np.float64)


def _levels(value: Value) -> tuple[Levels, float]:
    if (levels := levels_of(value)) is None or levels.scale.rank:
        raise _NoIntegerForm
    return levels, _known(levels.scale).item()


def _rescaled(
    x: Value, factors: np.ndarray | float, zeros: tuple[int, int], dtype: DType, axis: int = 0
) -> Value:
    mantissas, exponents = np.frexp(np.ravel(factors))
    if not (np.isfinite(mantissas).all() and (mantissas >= 0).all() and (exponents < 29).all()):
        raise _NoIntegerForm
    shifts = np.minimum(31 - exponents, 62)
    multipliers = np.minimum(np.rint(np.ravel(factors) * 2.0**shifts), 2**31 - 1).astype(int)
    numbers = {"multipliers": tuple(multipliers.tolist()), "shifts": tuple(shifts.tolist())}
    return ir.OPS["rescale"](x, **numbers, axis=axis, zeros=zeros, dtype=dtype)


def _finished(x: Value, scale: np.ndarray | float, zero: int, grid: _Grid, axis: int = 0) -> Value:
    """Integers of this scale and zero point, on the grid."""
    if x.dtype is not DType.I8 or (np.float32(scale), zero) != (np.float32(grid.scale), grid.zero):
        x = _rescaled(x, scale / grid.scale, (zero, grid.zero), DType.I8, axis)
    return x if (grid.low, grid.high) == (-128, 127) else ir.OPS["saturate"](x, low=grid.low, high=grid.high)


def _on_grid(value: Value, grid: _Grid) -> Value:
    if (node := value.node) is None:
        raise _NoIntegerForm
    if levels_of(value):
        levels, scale = _levels(value)
        return _finished(levels.values, scale, levels.zero, grid)
    if node.is_a("maximum", "minimum"):
        for x, bound in (node.inputs, node.inputs[::-1]):
            if (
                (number := splat_of(bound)) is not None
                and not math.isnan(number)
                and _only_source(value) is None
            ):
                end = "low" if node.is_a("maximum") else "high"
                return _on_grid(x, grid._replace(**{end: grid.level(number)}))
    if node.has(Trait.VIEW):
        return node.op(_on_grid(node.inputs[0], grid), **node.attrs)
    if (source := _only_source(value)) is not None:
        return _looked_up(value, source, grid)
    if node.op.name not in _FORMS:
        raise _NoIntegerForm
    return _FORMS[node.op.name](node, grid)


def _only_source(value: Value) -> Value | None:
    """The one dequantised tensor that the value is an elementwise function of."""
    sources, seen, pending = set[Value](), set[Value](), [value]
    while pending:
        if (each := pending.pop()) in seen or splat_of(each) is not None:
            continue
        seen.add(each)
        if each.node and each.node.op.elementwise:
            pending += each.node.inputs
        else:
            sources.add(each)
    source = sources.pop() if len(sources) == 1 else None
    return source if source is not None and levels_of(source) else None


def _looked_up(value: Value, source: Value, grid: _Grid) -> Value:
    levels, scale = _levels(source)

    def formula(x: Value) -> Value:
        copies = {source: x}

        def copied(each: Value) -> Value:
            if each not in copies:
                number, node = splat_of(each), each.node
                assert node
                if number is None:
                    copies[each] = node.op(*map(copied, node.inputs), **node.attrs)
                else:
                    copies[each] = ir.full(x.shape, number, each.dtype)
            return copies[each]

        return ir.quantize(
            copied(value), ir.constant(grid.scale, DType.F32), ir.constant(grid.zero, DType.I8), *grid[2:]
        )

    numbers = (_ALL_LEVELS - levels.zero).astype(np.float32) * np.float32(scale)
    (table,) = ir.interpret(ir.build(formula, [ir.TensorType((256,), DType.F32)]), [numbers])
    return ir.OPS["table"](levels.values, levels=tuple(table.tolist()))


def _layer(node: ir.Node, grid: _Grid) -> Value:
    if (product := product_of(node)) is None:
        raise _NoIntegerForm
    scales, sums = _known(product.scale).ravel(), product.sums()
    if product.bias is not None:
        offsets = np.rint(_known(product.bias) / scales)
        if not (np.abs(offsets) < 2**30).all():
            raise _NoIntegerForm
        bias = ir.constant(offsets, DType.I32)
        conv = sums.made_by("integer_conv")
        sums = (
            conv.op(*conv.inputs, bias, **conv.attrs)
            if conv
            else sums + ir.along(bias, product.axis, sums.rank)
        )
    return _finished(sums, scales, 0, grid, product.axis)


def _dense(node: ir.Node, grid: _Grid) -> Value:
    """As a convolution of one pixel, which is how an NPU takes constant weights with a scale for each row."""
    x, weight, *bias = node.inputs
    rows = weight if node.attrs.get("transposed") else None
    if (
        weight.rank != 2
        or not (levels := levels_of(weight))
        or levels.zero
        or known_value(levels.values) is None
    ):
        return _layer(node, grid)
    values, scale = (each if rows is not None or not each.rank else ir.swap_axes(each) for each in levels[:2])
    kernel = ir.dequantize(*(each[..., None, None] if each.rank else each for each in (values, scale)))
    pixels = ir.reshape(x, (ir.product(x.shape[:-1]), x.shape[-1], 1, 1))
    conv = ir.conv(pixels, kernel, *bias)
    assert conv.node
    return ir.reshape(_layer(conv.node, grid), node.output.shape)


def _sum(node: ir.Node, grid: _Grid) -> Value:
    terms = [_levels(operand) for operand in node.inputs]
    common = max(scale for _, scale in terms) / 2**_SUM_BITS
    wide = [_rescaled(levels.values, scale / common, (levels.zero, 0), DType.I32) for levels, scale in terms]
    return _finished(node.op(*wide), common, 0, grid)


def _elementwise_product(node: ir.Node, grid: _Grid) -> Value:
    factors = [_levels(operand) for operand in node.inputs]
    wide = [_rescaled(levels.values, 1.0, (levels.zero, 0), DType.I32) for levels, _ in factors]
    return _finished(ir.mul(*wide), factors[0][1] * factors[1][1], 0, grid)


def _max_pool(node: ir.Node, grid: _Grid) -> Value:
    levels, scale = _levels(node.inputs[0])
    return _finished(node.op(levels.values, **node.attrs), scale, levels.zero, grid)


def _window_mean(x: Value, grid: _Grid, window: ir.Shape, **geometry: ir.Attribute) -> Value:
    """A depthwise convolution with ones, so that the mean is rounded only once."""
    levels, scale = _levels(x)
    ones = ir.constant(np.ones((int(x.shape[1]), 1, *map(int, window)), np.int8))
    sums = ir.OPS["integer_conv"](levels.values, ones, zero=levels.zero, groups=x.shape[1], **geometry)
    return _finished(sums, scale / int(ir.product(window)), 0, grid)


def _mean(node: ir.Node, grid: _Grid) -> Value:
    (x,), count = node.inputs, node.inputs[0].rank - 2
    if count not in (1, 2) or tuple(node.attrs["axes"]) != tuple(range(2, x.rank)):
        raise _NoIntegerForm
    geometry = {"strides": (1,) * count, "dilations": (1,) * count, "padding": ((0, 0),) * count}
    return ir.reshape(_window_mean(x, grid, x.shape[2:], **geometry), node.output.shape)


def _pad(node: ir.Node, grid: _Grid) -> Value:
    fill = ir.constant(grid.level(_known(node.inputs[1]).item()), DType.I8)
    return node.op(_on_grid(node.inputs[0], grid), fill, **node.attrs)


_FORMS = ir.OpTable(
    conv=_layer,
    linear=_dense,
    matmul=_dense,
    add=_sum,
    sub=_sum,
    mul=_elementwise_product,
    max_pool=_max_pool,
    avg_pool=lambda node, grid: _window_mean(node.inputs[0], grid, **node.attrs),
    reduce_mean=_mean,
    pad=_pad,
    concat=lambda node, grid: node.op(*(_on_grid(part, grid) for part in node.inputs), **node.attrs),
)
