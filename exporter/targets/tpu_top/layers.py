"""Rules for reductions, matrix products, convolutions, pools and norms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from exporter import ir
from exporter.ir.ops.windows import Padding, Steps
from exporter.passes.rewrite import Rewritten
from exporter.targets.mlir import RuleTable

from .comparisons import compare, is_number, negation, where
from .departures import LOST_NAN
from .emitter import Emitter, Tensor
from .integers import NOT_INTEGERS, NOT_SMALL_INTEGERS, is_exact_sum
from .movement import reshape, transpose

RULES = RuleTable()
_MODES = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_WINDOWS = ir.op_names("conv", "max_pool", "avg_pool")


def _is_plain_pool(node: ir.Node) -> bool:
    sides = zip(node.attrs["window"], node.attrs["padding"], strict=True)
    is_dense_image = node.output.rank == 4 and set(node.attrs["dilations"]) == {1}
    return is_dense_image and all(max(padding) < size for size, padding in sides)


def other_form(node: ir.Node) -> Rewritten:
    """A window over one axis is a window over an image of one row."""
    if node.op.name not in _WINDOWS or node.output.rank != 3:
        return None
    row = {"window": 1, "strides": 1, "dilations": 1, "padding": (0, 0)}
    attrs = {key: (row[key], *attr) if key in row else attr for key, attr in node.attrs.items()}
    return ir.squeeze(
        node.op(
            *(ir.unsqueeze(operand, 2) if operand.rank == 3 else operand for operand in node.inputs), **attrs
        ),
        2,
    )


def _reduce(e: Emitter, mode: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The reduced axes are kept. The chip reduces only neighbouring axes at once."""
    for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
        chosen = [axis for _, axis in run]
        shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        if tuple(shape) != x.shape:
            x = e.op("Reduce", shape, x, axes=chosen, keepdims=True, mode=mode)
    return x


def _mended(
    e: Emitter, x: Tensor, result: Tensor, identity: float, any_of: Callable[[Tensor], Tensor]
) -> Tensor:
    """The extreme, with its NaN and its infinite identity restored."""
    if not LOST_NAN.applies():
        return result
    result = where(e, any_of(compare(e, "ne", x, identity)), result, identity)
    return where(e, any_of(negation(e, is_number(e, x))), math.nan, result)


@RULES("reduce_sum", dtypes=NOT_SMALL_INTEGERS, when=is_exact_sum)
@RULES("reduce_max", "reduce_min")
def _reduction(e: Emitter, node: ir.Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    result = _reduce(e, _MODES[node.op.name], x, axes)
    if not node.is_a("reduce_sum") and node.output.dtype.is_float:
        identity = node.output.dtype.identity(node.op.combine)
        result = _mended(e, x, result, identity, lambda mask: _reduce(e, "ReduceMax", mask, axes))
    return reshape(e, result, node.output.shape)


@RULES("matmul", dtypes=NOT_INTEGERS)
def _matmul(e: Emitter, node: ir.Node, left: Tensor, right: Tensor) -> Tensor:
    return e.op("MatMul", node.output.shape, left, right, None)


@RULES("linear", dtypes=NOT_INTEGERS)
def _linear(
    e: Emitter, node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool
) -> Tensor:
    right = transpose(e, weight, (1, 0)) if transposed else weight
    return _biased(e, weight, bias, -1, lambda addend: e.op("MatMul", node.output.shape, x, right, addend))


def _biased(
    e: Emitter, weight: Tensor, bias: Tensor | None, axis: int, product: Callable[[Tensor | None], Tensor]
) -> Tensor:
    """The compiler lays out a bias together with its weights, so it takes one only if both are stored."""
    if bias is None or (weight.array is not None and bias.array is not None):
        return product(bias)
    result = product(None)
    shape: list[ir.Size] = [1] * len(result.shape)
    shape[axis] = bias.shape[0]
    return e.op("Add", result.shape, result, reshape(e, bias, shape))


def _pads(padding: Padding) -> list[ir.Size]:
    return [pair[side] for side in (0, 1) for pair in padding]


@RULES("conv", dtypes=NOT_INTEGERS, when=lambda node: node.output.rank == 4)
def _conv(
    e: Emitter, node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: ir.Attribute
) -> Tensor:
    geometry = {
        "kernel_shape": weight.shape[2:],
        "strides": attrs["strides"],
        "pads": _pads(attrs["padding"]),
        "dilations": attrs["dilations"],
        "group": attrs["groups"],
        "weight_is_coeff": int(weight.array is not None),
    }
    return _biased(
        e, weight, bias, 1, lambda addend: e.op("Conv", node.output.shape, x, weight, addend, **geometry)
    )


@RULES("max_pool", "avg_pool", when=_is_plain_pool)
def _pool(
    e: Emitter, node: ir.Node, x: Tensor, window: Steps, strides: Steps, padding: Padding, **_: ir.Attribute
) -> Tensor:
    def pool(kind: str, image: Tensor, **more: object) -> Tensor:
        geometry = {"kernel_shape": window, "strides": strides, "pads": _pads(padding)}
        return e.op(kind, node.output.shape, image, **geometry, **more)

    if node.is_a("avg_pool"):
        return pool("AvgPool", x, count_include_pad=True)
    result = pool("MaxPool", x)
    if not node.output.dtype.is_float:
        return result
    return _mended(e, x, result, -math.inf, lambda mask: pool("MaxPool", mask))


@RULES("softmax")
def _softmax(e: Emitter, node: ir.Node, x: Tensor, axis: int) -> Tensor:
    return e.op("Softmax", x.shape, x, axis=e.axis(axis))


@RULES("layer_norm")
def _layer_norm(e: Emitter, node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    axis = len(x.shape) - len(scale.shape)
    return e.op(
        "LayerNorm", x.shape, x, scale, bias, normalized_shape=scale.shape, axis=e.axis(axis), eps=epsilon
    )
