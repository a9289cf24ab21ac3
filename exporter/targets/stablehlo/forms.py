"""The last rewrite: the IR's operations in the forms that StableHLO has, with the same meaning."""

from __future__ import annotations

import math

from exporter import ir, passes
from exporter.departures import Reproducer, for_xla
from exporter.ir import DType, TensorType
from exporter.ir.ops.windows import Padding, Steps
from exporter.passes.casts import goes_by_int32
from exporter.passes.elementwise_groups import broadcast_source
from exporter.passes.folding import splat_of
from exporter.passes.rewrite import Rewritten
from exporter.passes.simplify import simplify
from exporter.passes.single_element_windows import SINGLE_WINDOWS
from exporter.targets.mlir import NativeOp, RuleTable, power, widened

from .dots import DOT_GENERAL, dot_general

ROUNDED_QUOTIENTS = for_xla(
    "rounded-quotients",
    "With its default flags, XLA multiplies by the reciprocal of a constant or broadcast divisor.",
    "An `optimization_barrier` on the divisor of a quotient that is then rounded.",
    "`floor(41 / 41)` is 0 on XLA with its default flags",
    needs={"stablehlo": ["stablehlo.optimization_barrier"]},
    reproducer=Reproducer(
        "stablehlo",
        "lambda x: (x / 41).floor()",
        "tensor([41.0, 82.0])",
        options={"xla_disable_hlo_passes": ""},
    ),
)

BARRIER = NativeOp("barrier")
BROADCAST_IN_DIM = NativeOp("broadcast_in_dim")
CONVOLUTION = NativeOp("convolution")
CROP = NativeOp("crop")
REDUCE_WINDOW = NativeOp("reduce_window")
SPLAT = NativeOp("splat")
UPDATE_SLICE = NativeOp("update_slice")

# A window as long as the axis is one readable operation, but quadratic where a compiler does not know it.
_LONGEST_WINDOW_SCAN = 1024

# Operation name -> `form(node, *operands, **attributes)`, which gives its results or None to keep the node.
FORMS = RuleTable()


def to_forms(graph: ir.Graph) -> ir.Graph:
    def rule(node: ir.Node) -> Rewritten:
        form = FORMS.get(node.op.name)
        return form.emit(node, *node.inputs, **node.attrs) if form else None

    return passes.remove_dead_code(passes.rewrite(graph, rule, again=True))


FORMS["matmul"] = lambda node, x, y: ir.full_like(node.output, 0) if 0 in x.shape else dot_general(node)
FORMS["reshape"] = lambda node, x, shape: simplify(node)


@FORMS("broadcast")
def _broadcast(node: ir.Node, x: ir.Value, shape: ir.Shape) -> Rewritten:
    source, axes = broadcast_source(node.output)
    if (constant := source.made_by("constant")) and source.numel == 1 and ir.is_static(shape):
        return SPLAT(value=constant.attrs["value"], result=node.output.type)
    return BROADCAST_IN_DIM(source, axes=axes, result=node.output.type)


@FORMS("floor", "ceil", "round")
def _round(node: ir.Node, x: ir.Value, **attrs: ir.Attribute) -> Rewritten:
    division = x.made_by("div")
    source = division.inputs[1].node if division else None
    if division is None or source is None or not source.is_a("constant", "splat", "broadcast_in_dim"):
        return None
    if not ROUNDED_QUOTIENTS.applies():
        return None
    dividend, divisor = division.inputs
    return node.op(dividend / BARRIER(divisor, result=divisor.type), **attrs)


@FORMS("convert")
def _convert(node: ir.Node, x: ir.Value, dtype: DType) -> Rewritten:
    if dtype is DType.BOOL:
        return ir.ne(x, 0)
    if goes_by_int32(x.dtype, dtype):
        return ir.convert(ir.convert(x, DType.I32), dtype)
    return _round(node, x, dtype=dtype) if x.dtype.is_float and dtype.is_integer else None


# StableHLO's specification has no slice with dynamic bounds and sizes, but `dynamic_pad` can crop.
@FORMS("slice")
def _slice(node: ir.Node, x: ir.Value, starts: ir.Shape, limits: ir.Shape, steps: Steps) -> Rewritten:
    if ir.is_static((*starts, *limits)):
        return None
    shape = node.output.shape
    for axis, step in enumerate(steps):
        if step != 1:
            x = ir.take(x, ir.iota(shape[axis]) * step + starts[axis], axis)
    lows = tuple(-start if step == 1 else 0 for start, step in zip(starts, steps, strict=True))
    highs = tuple(size - have - low for size, have, low in zip(shape, x.shape, lows, strict=True))
    if x.shape == shape and all(low == 0 for low in lows):
        return x
    amounts = {"low": lows, "high": highs, "interior": (0,) * x.rank}
    return CROP(x, ir.constant(0, x.dtype), **amounts, result=node.output.type)


@FORMS("iota")
def _iota(node: ir.Node, length: ir.Size, dtype: DType) -> Rewritten:
    return None if dtype.bits >= 32 else ir.convert(ir.iota(length, DType.I32), dtype)


def _number_of(value: ir.Value) -> float | None:
    """`splat_of`, which also looks through StableHLO's forms of a broadcast."""
    node = value.made_by("splat") or value.made_by("broadcast_in_dim")
    if node is None:
        return splat_of(value)
    return _number_of(node.inputs[0]) if node.inputs else node.attrs["value"].item()


FORMS["pow"] = lambda node, x, y: power(x, y, _number_of)
FORMS["abs"] = lambda node, x: x if x.dtype is DType.U8 else None
FORMS["shift_right"] = lambda node, x, by: ir.shift_right_logical(x, by) if x.dtype is DType.U8 else None


@FORMS("reduce_sum", "reduce_prod", "logistic")
def _accumulate(node: ir.Node, x: ir.Value, **_: ir.Attribute) -> Rewritten:
    return widened(node) if x.dtype.is_half else None


@FORMS("put", "scatter")
def _write(
    node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, axis: int, combine: str
) -> Rewritten:
    if 0 in updates.shape:
        return x
    if node.has(ir.Trait.WRITES_RUN):
        start = ir.reshape(indices[:1], ())
        corner = [start if at == axis else ir.constant(0, start.dtype) for at in range(x.rank)]
        return UPDATE_SLICE(x, updates, *corner, result=x.type)
    return widened(node) if x.dtype.is_half and combine in ("add", "mul") else None


def _is_short_scan(node: ir.Node) -> bool:
    length = node.output.shape[node.attrs["axis"]]
    return isinstance(length, int) and length <= _LONGEST_WINDOW_SCAN


@FORMS("cumsum", when=_is_short_scan)
def _cumsum(node: ir.Node, x: ir.Value, axis: int) -> Rewritten:
    if x.dtype.is_half:
        return widened(node)
    ones, length = (1,) * x.rank, x.shape[axis]
    padding = tuple((length - 1, 0) if other == axis else (0, 0) for other in range(x.rank))
    geometry = {"window": ir.replaced(ones, axis, length), "strides": ones, "dilations": ones}
    return REDUCE_WINDOW(x, combine="add", padding=padding, result=x.type, **geometry)


@FORMS("max_pool", "avg_pool")
def _pool(node: ir.Node, x: ir.Value, padding: Padding, **geometry: ir.Attribute) -> Rewritten:
    is_max = node.is_a("max_pool")
    if not is_max and x.dtype.is_half:
        return widened(node)
    if not ir.is_static(sum(padding, ())):
        x = ir.pad_spatial(x, padding, x.dtype.lowest if is_max else 0)
        padding = ((0, 0),) * len(padding)
    pooled = REDUCE_WINDOW(
        x,
        combine="max" if is_max else "add",
        padding=((0, 0), (0, 0), *padding),
        result=node.output.type,
        **{name: (1, 1, *steps) for name, steps in geometry.items()},
    )
    return pooled if is_max else pooled / math.prod(geometry["window"])


def _convolve(
    left: ir.Value, right: ir.Value, shape: ir.Shape, layouts: tuple[str, str], **attrs: ir.Attribute
) -> ir.Value:
    """The result is always [batch, features, ...]: the reference interpreter mistakes any other order."""
    wide = left.dtype.accumulator
    if 0 in left.shape or 0 in right.shape:
        return ir.full(shape, 0, wide)
    return CONVOLUTION(left, right, layouts=layouts, result=TensorType(shape, wide), **attrs)


def _finish(node: ir.Node, wide: ir.Value, *bias: ir.Value) -> ir.Value:
    for vector in bias:
        wide += ir.along(ir.convert(vector, wide.dtype), 1, wide.rank)
    return ir.convert(wide, node.output.dtype)


@FORMS("conv")
def _conv(
    node: ir.Node, x: ir.Value, weight: ir.Value, *bias: ir.Value, groups: int, **geometry: ir.Attribute
) -> ir.Value:
    shape, layouts, dilations = node.output.shape, ("b, f", "o, i"), geometry["dilations"]
    axes = zip(x.shape[2:], weight.shape[2:], shape[2:], geometry["padding"], dilations, strict=True)
    padding = tuple((low, (k - 1) * d + 1 - n - low if m == 1 else high) for n, k, m, (low, high), d in axes)
    if padding != geometry["padding"] and not SINGLE_WINDOWS.applies():
        padding = geometry["padding"]
    steps = {"window_strides": geometry["strides"], "rhs_dilation": dilations}
    wide = _convolve(x, weight, shape, layouts, padding=padding, steps=steps, groups=(groups, 1))
    return _finish(node, wide, *bias)


@FORMS("conv_transpose")
def _conv_transpose(
    node: ir.Node, x: ir.Value, weight: ir.Value, *bias: ir.Value, groups: int, **geometry: ir.Attribute
) -> ir.Value:
    strides, crop, dilations, size = (geometry[key] for key in ("strides", "crop", "dilations", "size"))
    channels, per_group, *kernel = weight.shape
    if groups > 1:
        split = ir.reshape(weight, (groups, channels // groups, per_group, *kernel))
        weight = ir.reshape(ir.swap_axes(split, 0, 1), (channels // groups, groups * per_group, *kernel))
    parts = zip(x.shape[2:], kernel, strides, crop, dilations, size, strict=True)
    wide = _convolve(
        x,
        ir.reverse(weight, range(2, x.rank)),
        node.output.shape,
        ("b, f", "i, o"),
        padding=tuple(((k - 1) * d - c, out + c - (n - 1) * s - 1) for n, k, s, c, d, out in parts),
        steps={"lhs_dilation": strides, "rhs_dilation": dilations},
        groups=(groups, 1),
    )
    return _finish(node, wide, *bias)


# The gradient acts as the window, which cannot be empty.
@FORMS("conv_weight_grad", when=lambda node: 0 not in node.inputs[1].shape[2:])
def _conv_weight_grad(
    node: ir.Node, x: ir.Value, grad: ir.Value, groups: int, **geometry: ir.Attribute
) -> ir.Value:
    """The gradient slides over the input, and the batch is what is summed over."""
    kernel, strides, padding, dilations = (
        geometry[key] for key in ("kernel", "strides", "padding", "dilations")
    )
    parts = zip(x.shape[2:], grad.shape[2:], kernel, strides, padding, dilations, strict=True)
    wide = _convolve(
        x,
        grad,
        (x.shape[1] // groups, grad.shape[1], *kernel),
        ("f, b", "i, o"),
        padding=tuple((low, (k - 1) * d + (m - 1) * s + 1 - n - low) for n, m, k, s, (low, _), d in parts),
        steps={"window_strides": dilations, "rhs_dilation": strides},
        groups=(1, groups),
    )
    return _finish(node, ir.swap_axes(wide, 0, 1))


def _row_sums(x: ir.Value, axis: int) -> ir.Value:
    return ir.unsqueeze(ir.reduce_sum(ir.convert(x, DType.I32), [axis]), axis)


# The two products of levels take int8 and give int32. The zero points are taken off afterwards.
@FORMS("integer_matmul")
def _integer_matmul(node: ir.Node, x: ir.Value, y: ir.Value, zeros: tuple[int, int]) -> ir.Value:
    batch, last = tuple(range(x.rank - 2)), x.rank - 1
    sums = DOT_GENERAL(
        x, y, batch=(batch, batch), contracting=((last,), (last - 1,)), result=node.output.type
    )
    if zeros[0]:
        sums -= (_row_sums(y, last - 1) - zeros[1] * y.shape[-2]) * zeros[0]
    return sums - _row_sums(x, last) * zeros[1] if zeros[1] else sums


# IREE cannot compile a depthwise convolution that widens, so one in groups is computed in int32.
@FORMS("integer_conv", when=lambda node: node.attrs["groups"] == 1)
def _integer_conv(
    node: ir.Node,
    x: ir.Value,
    weight: ir.Value,
    *bias: ir.Value,
    zero: int,
    padding: Padding,
    **attrs: ir.Attribute,
) -> ir.Value:
    sums = CONVOLUTION(
        ir.pad_spatial(x, padding, zero),
        weight,
        layouts=("b, f", "o, i"),
        padding=((0, 0),) * len(padding),
        steps={"window_strides": attrs["strides"], "rhs_dilation": attrs["dilations"]},
        groups=(attrs["groups"], 1),
        result=node.output.type,
    )
    return _finish(node, sums, *bias, ir.reduce_sum(ir.convert(weight, DType.I32), range(1, x.rank)) * -zero)
