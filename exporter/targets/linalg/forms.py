"""The last rewrite: the IR's operations in the forms that linalg has, with the same meaning."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir, passes
from exporter.ir import DType, TensorType, Value
from exporter.ir.ops.windows import Padding, Steps
from exporter.ir.sizes import bounds
from exporter.passes.equal_terms import EQUAL_TERMS
from exporter.passes.fallbacks.angles import LARGE_ANGLES
from exporter.passes.folding import splat_of
from exporter.passes.long_sums import BLOCK, BLOCKED_SUMS
from exporter.passes.rewrite import Rewritten
from exporter.passes.simplify import simplify
from exporter.passes.single_element_windows import SINGLE_WINDOWS
from exporter.targets.mlir import NativeOp, RuleTable, power, widened

from . import functions, sorting, writes
from .departures import BFLOAT16_ROUND_TRIPS, ZERO_OPERANDS

CONVOLUTION = NativeOp("convolution")
EMPTY = NativeOp("empty")
POOLING = NativeOp("pooling")
PRODUCT = NativeOp("product")
WINDOW_WINNER = NativeOp("window_winner")

_LONGEST_SUM = 512
_CONVOLUTIONS = {1: "conv_1d_ncw_fcw", 2: "conv_2d_nchw_fchw", 3: "conv_3d_ncdhw_fcdhw"}
_POOL_LAYOUTS = {1: "ncw", 2: "nchw", 3: "ndhwc"}

# Operation name -> `form(node, *operands, **attributes)`, which gives its results or None to keep the node.
FORMS = RuleTable()
FORMS("put", "scatter")(writes.write)
# `fuse_groups` takes every broadcast into a loop.
FORMS["broadcast"] = lambda node, x, shape: None
# Operation name -> `rule(*operands, **attributes)`, which says it with the IR's other operations.
ALTERNATIVES = ir.OpTable[Callable[..., Rewritten]](sort=sorting.sort, cumsum=sorting.cumsum)


def to_forms(graph: ir.Graph) -> ir.Graph:
    def rule(node: ir.Node) -> Rewritten:
        if node.op is not EMPTY and node.outputs and all(0 in value.shape for value in node.outputs):
            return [EMPTY(result=value.type) for value in node.outputs]
        form = FORMS.get(node.op.name)
        return form.emit(node, *node.inputs, **node.attrs) if form else None

    return passes.remove_dead_code(passes.rewrite(graph, rule, again=True))


FORMS["reshape"] = lambda node, x, shape: simplify(node)


FORMS["reduce_prod"] = lambda node, x, axes: widened(node) if x.dtype.is_half else None


@FORMS("reduce_sum")
def _sum(node: ir.Node, x: Value, axes: tuple[int, ...]) -> Rewritten:
    """A long sum goes in stages, since the error of one running total grows with its length."""
    if x.dtype.is_half:
        return widened(node)
    if (repeat := x.made_by("broadcast")) and repeat.inputs[0].numel == 1 and EQUAL_TERMS.applies():
        count = ir.constant(ir.product(x.shape[axis] for axis in axes), DType.I64)
        total = ir.reshape(repeat.inputs[0], ()) * ir.convert(count, x.dtype)
        return ir.broadcast(ir.select(count > 0, total, 0), node.output.shape)
    if not x.dtype.is_float or bounds(ir.product(x.shape[axis] for axis in axes))[1] <= _LONGEST_SUM:
        return None
    *others, axis = axes
    if not (others or isinstance(x.shape[axis], int)) or not BLOCKED_SUMS.applies():
        return None
    if others:
        return ir.reduce_sum(ir.reduce_sum(x, axis), others)
    length = int(x.shape[axis])
    whole = length - length % BLOCK
    blocks = ir.reshape(ir.slice_axis(x, axis, 0, whole), ir.replaced(x.shape, axis, whole // BLOCK, BLOCK))
    total = ir.reduce_sum(ir.reduce_sum(blocks, axis + 1), axis)
    return total + ir.reduce_sum(ir.slice_axis(x, axis, whole, length), axis) if whole < length else total


@FORMS("sin", "cos")
def _sine(node: ir.Node, x: Value) -> Rewritten:
    if x.dtype is DType.F32:
        return functions.sine(x, quarter_turns=int(node.is_a("cos"))) if LARGE_ANGLES.applies() else None
    return widened(node) if x.dtype.is_half else None


FORMS["pow"] = lambda node, x, y: widened(node) if x.dtype.is_half else power(x, y)


@FORMS("convert")
def _convert(node: ir.Node, x: Value, dtype: DType) -> Rewritten:
    if x.dtype is DType.BF16 and dtype.is_float and x.made_by("convert") and BFLOAT16_ROUND_TRIPS.applies():
        return ir.convert(functions.widen_bfloat16(x), dtype)
    return None


def _narrow(x: Value) -> Value:
    node = x.made_by("convert")
    return node.inputs[0] if node and node.inputs[0].dtype.is_half and x.dtype is DType.F32 else x


def _unlike_the_accumulator(x: Value) -> Value:
    return ir.full_like(x, -0.0) if splat_of(x) == 0 and ZERO_OPERANDS.applies() else x


@FORMS("matmul")
def _matmul(node: ir.Node, left: Value, right: Value) -> Value:
    output = node.output
    if 0 in left.shape:
        return ir.full_like(output, 0)
    if 0 in (splat_of(left), splat_of(right)) and not output.dtype.is_float:
        return ir.full_like(output, 0)
    left, right = _unlike_the_accumulator(left), _unlike_the_accumulator(right)
    batch = (ir.product(output.shape[:-2]),) if output.rank > 2 else ()
    last_two_swapped = (*range(output.rank - 2), output.rank - 1, output.rank - 2)
    operands, swapped = [], []
    for operand in (left, right):
        source = operand.made_by("transpose")
        swapped.append(source is not None and source.attrs["permutation"] == last_two_swapped)
        operands.append(source.inputs[0] if source and swapped[-1] else operand)
    if _narrow(operands[0]).dtype is _narrow(operands[1]).dtype:
        operands = list(map(_narrow, operands))
    result = TensorType(batch + output.shape[-2:], output.dtype.accumulator)
    product = PRODUCT(
        *(ir.reshape(operand, batch + operand.shape[-2:]) for operand in operands),
        swapped=swapped,
        result=result,
    )
    return ir.convert(ir.reshape(product, output.shape), output.dtype)


def _exact_padding(x: Value, window: ir.Shape, padding: Padding, strides: Steps, dilations: Steps) -> Padding:
    """Padding that also crops what no window reaches."""
    parts = zip(x.shape[2:], window, padding, strides, dilations, strict=True)
    exact = tuple(
        (low, high - (n + low + high - (k - 1) * d - 1) % s if ir.is_static((n, k, low, high)) else high)
        for n, k, (low, high), s, d in parts
    )
    return exact if exact != padding and SINGLE_WINDOWS.applies() else padding


def _convolve(x: Value, weight: Value, counts: ir.Shape, groups: int, **steps: ir.Attribute) -> Value:
    (batch, channels), filters, kernel = x.shape[:2], weight.shape[0], weight.shape[2:]
    shape, dtype = (batch, filters, *counts), x.dtype.accumulator
    if groups == 1:
        return CONVOLUTION(
            x, weight, name=_CONVOLUTIONS[len(kernel)], result=TensorType(shape, dtype), **steps
        )
    if len(kernel) == 1:
        steps = {name: (1, *amounts) for name, amounts in steps.items()}
        return ir.squeeze(_convolve(x[:, :, None], weight[:, :, None], (1, *counts), groups, **steps), 2)
    if groups == channels == filters:
        name = "depthwise_conv_2d_nchw_chw"
        return CONVOLUTION(x, ir.squeeze(weight, 1), name=name, result=TensorType(shape, dtype), **steps)
    x = ir.reshape(x, (batch, groups, weight.shape[1], *x.shape[2:]))
    weight = ir.reshape(weight, (groups, filters // groups, *weight.shape[1:]))
    result = TensorType((batch, groups, filters // groups, *counts), dtype)
    return ir.reshape(CONVOLUTION(x, weight, name="conv_2d_ngchw_gfchw", result=result, **steps), shape)


# No named operation has both groups and three spatial axes.
@FORMS("conv", when=lambda node: node.attrs["groups"] == 1 or node.output.rank < 5)
def _conv(
    node: ir.Node, x: Value, weight: Value, *bias: Value, padding: Padding, groups: int, **steps: ir.Attribute
) -> Value:
    output = node.output
    if 0 in x.shape or 0 in weight.shape:
        result = ir.full(output.shape, 0, output.dtype.accumulator)
    else:
        padded = ir.pad_spatial(
            _unlike_the_accumulator(x), _exact_padding(x, weight.shape[2:], padding, **steps)
        )
        result = _convolve(padded, weight, output.shape[2:], groups, **steps)
    for vector in bias:
        result += ir.along(ir.convert(vector, result.dtype), 1, result.rank)
    return ir.convert(result, output.dtype)


@ALTERNATIVES("conv_weight_grad")
def _conv_weight_grad(
    x: Value, grad: Value, kernel: Steps, strides: Steps, padding: Padding, dilations: Steps, groups: int
) -> Rewritten:
    """A convolution in which the gradient slides over the input, and the batch is what is summed over."""
    batch, channels, *sizes = x.shape
    if (groups > 1 and len(kernel) == 3) or 0 in grad.shape:
        return None
    split = ir.swap_axes(ir.reshape(x, (batch, groups, channels // groups, *sizes)), 0, 2)
    parts = zip(sizes, grad.shape[2:], kernel, strides, padding, dilations, strict=True)
    exact = tuple((low, (k - 1) * d + (m - 1) * s + 1 - n - low) for n, m, k, s, (low, _), d in parts)
    padded = ir.pad_spatial(ir.reshape(split, (channels // groups, groups * batch, *sizes)), exact)
    result = ir.conv(padded, ir.swap_axes(grad, 0, 1), strides=dilations, dilations=strides, groups=groups)
    return ir.swap_axes(result, 0, 1)


@FORMS("max_pool", "avg_pool")
def _pool(node: ir.Node, x: Value, window: ir.Shape, padding: Padding, **steps: ir.Attribute) -> Rewritten:
    is_max, output = node.is_a("max_pool"), node.output
    if x.dtype is DType.U8:  # The named maximum is signed.
        return ir.convert(node.op(ir.convert(x, DType.I32), **node.attrs), DType.U8)
    if x.dtype.is_half:
        return widened(node)
    start, channels_last = x.dtype.lowest if is_max else 0, len(window) == 3
    x, shape = ir.pad_spatial(x, _exact_padding(x, window, padding, **steps), start), output.shape
    if channels_last:
        x, shape = ir.move_axis(x, 1, -1), (shape[0], *shape[2:], shape[1])
    name = f"pooling_{_POOL_LAYOUTS[len(window)]}_{'max' if is_max else 'sum'}"
    pooled = POOLING(x, name=name, window=window, start=start, result=TensorType(shape, x.dtype), **steps)
    pooled = ir.move_axis(pooled, -1, 1) if channels_last else pooled
    return pooled if is_max else pooled / math.prod(window)


@ALTERNATIVES("max_pool_indices")
def _max_pool_indices(x: Value, padding: Padding, **geometry: ir.Attribute) -> Value:
    best = ir.max_pool(x, padding=padding, **geometry)
    places = ir.reshape(ir.iota(ir.product(x.shape[2:]), DType.I32), x.shape[2:])
    padding = _exact_padding(x, padding=padding, **geometry)
    lows, highs = zip(*padding, strict=True)
    places = ir.pad(places, lows, highs, -1)
    key = WINDOW_WINNER(
        ir.pad_spatial(x, padding), places, best, result=TensorType(best.shape, DType.I32), **geometry
    )
    return ir.convert(ir.select(ir.eq(key, DType.I32.lowest), -1, ir.select(key < 0, ~key, key)), DType.I64)
