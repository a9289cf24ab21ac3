"""Rules for constants, and for operations that move elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exporter import ir
from exporter.ir.ops.windows import Steps
from exporter.passes.folding import splat_of
from exporter.targets.mlir import RuleTable

from .emitter import Emitter, Tensor
from .integers import is_exact_constant

RULES = RuleTable()


def reshape(e: Emitter, x: Tensor, shape: Sequence[ir.Size]) -> Tensor:
    shape = tuple(shape) or (1,)
    if shape == x.shape:
        return x
    if x.array is not None:
        return e.constant(x.array.reshape(shape), x.label)
    if x.number is not None:
        return broadcast(e, reshape(e, x.compact, (1,)), shape)
    return e.later(shape, lambda: e.op("Reshape", shape, x, shape=shape))


@RULES("constant", when=is_exact_constant)
def _constant(e: Emitter, node: ir.Node, value: np.ndarray) -> Tensor:
    return e.constant(value)


@RULES("reshape")
def _reshape(e: Emitter, node: ir.Node, x: Tensor, shape: ir.Shape) -> Tensor:
    return reshape(e, x, shape)


@RULES("broadcast")
def _broadcast(e: Emitter, node: ir.Node, x: Tensor, shape: ir.Shape) -> Tensor:
    return broadcast(e, x, shape)


def broadcast(e: Emitter, x: Tensor, shape: Sequence[ir.Size]) -> Tensor:
    source = reshape(e, x.compact, (1,) * (len(shape) - len(x.shape)) + x.compact.shape)
    if source.shape == shape:
        return source

    def tiled() -> Tensor:
        result = source
        for axis, size in enumerate(shape):
            if result.shape[axis] != size:
                counts = ir.replaced((1,) * len(shape), axis, size)
                result = e.op("Tile", ir.replaced(result.shape, axis, size), result, tile=counts)
        return result

    return e.later(shape, tiled, source)


@RULES("transpose")
def _transpose(e: Emitter, node: ir.Node, x: Tensor, permutation: tuple[int, ...]) -> Tensor:
    return transpose(e, x, permutation)


def transpose(e: Emitter, x: Tensor, order: tuple[int, ...]) -> Tensor:
    if x.array is not None:
        return e.constant(x.array.transpose(order), x.label)
    return e.op("Permute", [x.shape[axis] for axis in order], x, order=order)


@RULES("slice")
def _slice(e: Emitter, node: ir.Node, x: Tensor, starts: ir.Shape, limits: ir.Shape, steps: Steps) -> Tensor:
    return e.op("Slice", node.output.shape, x, None, None, None, offset=starts, ends=limits, steps=steps)


@RULES("pad", when=lambda node: not any(node.attrs["interior"]) and splat_of(node.inputs[1]) is not None)
def _pad(
    e: Emitter, node: ir.Node, x: Tensor, fill: Tensor, low: ir.Shape, high: ir.Shape, interior: Steps
) -> Tensor:
    return e.op("Pad", node.output.shape, x, paddings=(*low, *high), val=fill.number, mode="constant")


@RULES("concat")
def _concat(e: Emitter, node: ir.Node, *parts: Tensor, axis: int) -> Tensor:
    return e.op("Concat", node.output.shape, *parts, axis=e.axis(axis))


@RULES("reverse")
def _reverse(e: Emitter, node: ir.Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if len(x.shape) == 1:  # The interpreter aborts on a vector.
        x = reshape(e, x, (*x.shape, 1))
    for axis in axes:
        x = e.op("Reverse", x.shape, x, axis=axis)
    return reshape(e, x, node.output.shape)


@RULES("take")
def _take(e: Emitter, node: ir.Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return e.op("Gather", node.output.shape, x, indices, axis=e.axis(axis), keepdims=True)


@RULES("gather")
def _gather(e: Emitter, node: ir.Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return e.op("GatherElements", node.output.shape, x, indices, axis=axis)
