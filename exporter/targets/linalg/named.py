"""What linalg has a named operation for: transposes, reductions, products, convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import Node
from exporter.ir.ops.windows import Steps
from exporter.targets.mlir import REDUCTIONS, RuleTable, identity

from .emitter import Emitter
from .forms import CONVOLUTION, POOLING, PRODUCT
from .scalars import combine

RULES = RuleTable()


def _with_body(
    e: Emitter,
    name: str,
    x: mlir.Value,
    start: mlir.Value,
    body: Callable[[mlir.Value, mlir.Value], mlir.Value],
    **attributes: mlir.Attribute,
) -> mlir.Value:
    operation = e.builder.operation(f"linalg.{name}", [start.type], [x, start], attributes, regions=1)
    with e.block(operation.regions[0], [x.type.element_type] * 2) as (new, old):
        e.builder.operation("linalg.yield", [], [body(new, old)])
    return operation.result


@RULES("transpose")
def _transpose(e: Emitter, node: Node, x: mlir.Value, permutation: tuple[int, ...]) -> mlir.Value:
    start = e.empty(tuple(node.inputs[0].shape[axis] for axis in permutation), node.output.dtype)
    return _with_body(
        e, "transpose", x, start, lambda new, _: new, permutation=e.builder.integers(permutation)
    )


@RULES(*REDUCTIONS)
def _reduce(e: Emitter, node: Node, x: mlir.Value, axes: tuple[int, ...]) -> mlir.Value:
    how, dtype = node.op.combine, node.output.dtype
    kept = tuple(size for axis, size in enumerate(node.inputs[0].shape) if axis not in axes)
    start, dimensions = e.filled(kept, dtype, identity(how, dtype)), e.builder.integers(axes)
    return _with_body(
        e, "reduce", x, start, lambda new, old: combine(e, how, dtype, new, old), dimensions=dimensions
    )


@RULES(PRODUCT.name)
def _product(
    e: Emitter, node: Node, *operands: mlir.Value, swapped: tuple[bool, bool], result: ir.TensorType
) -> mlir.Value:
    """Of matrices, or of one batch of them. An operand may have its last two axes swapped."""
    *batch, rows, columns, depth = range(result.rank + 1)
    left, right = (
        loops[::-1] if swap else loops
        for loops, swap in zip(([rows, depth], [depth, columns]), swapped, strict=True)
    )
    maps = e.maps(result.rank + 1, [batch + left, batch + right, range(result.rank)])
    start = e.filled(result.shape, result.dtype, 0)
    return e.named("batch_matmul" if batch else "matmul", operands, start, indexing_maps=maps)


def _steps(e: Emitter, **steps: ir.Attribute) -> dict[str, mlir.Attribute]:
    return {name: e.builder.dense(np.array(amounts, np.int64)) for name, amounts in steps.items()}


@RULES(CONVOLUTION.name)
def _convolution(
    e: Emitter,
    node: Node,
    x: mlir.Value,
    weight: mlir.Value,
    name: str,
    result: ir.TensorType,
    **steps: ir.Attribute,
) -> mlir.Value:
    return e.named(name, [x, weight], e.filled(result.shape, result.dtype, 0), **_steps(e, **steps))


@RULES(POOLING.name)
def _pooling(
    e: Emitter,
    node: Node,
    x: mlir.Value,
    name: str,
    window: Steps,
    start: float,
    result: ir.TensorType,
    **steps: ir.Attribute,
) -> mlir.Value:
    operands = [x, e.empty(window, result.dtype)]
    return e.named(name, operands, e.filled(result.shape, result.dtype, start), **_steps(e, **steps))
