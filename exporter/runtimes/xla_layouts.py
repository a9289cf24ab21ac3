"""Keeps activations channels-last from one convolution to the next, as XLA's CPU kernels have them.

XLA would transpose before and after every convolution, and compute what lies between them channels-first.
In a branch or a loop it would not transpose at all, but use a plain loop that is many times slower.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .refinement import Module, Operation, find_operations, main_function

_CHANNELS_FIRST = re.compile(r"\[b, f, (\d(?:, \d)*)\]")
_AXES = re.compile(r"\[(.*?)\]")
_ELEMENTWISE = frozenset(f"stablehlo.{name}" for name in (
    "abs", "add", "and", "compare", "convert", "divide", "exponential", "logistic", "maximum", "minimum",
    "multiply", "negate", "not", "or", "rsqrt", "select", "sqrt", "subtract", "tanh",
))  # fmt: skip
_PER_AXIS = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def keep_channels_last(module: Module) -> None:
    """Works in place. The transposes that nothing reads in the end are left for XLA to remove."""
    from jaxlib.mlir import ir

    with module.context, ir.Location.unknown():
        mover, main = _Mover(ir), main_function(module).operation
        for operation in list(_operations_in(main)):
            mover.visit(operation)
        for convolution in find_operations(module, "convolution"):
            if convolution.parent.name != "func.func":
                mover.lay_out_convolution(convolution)


def _operations_in(outer: Operation) -> Iterator[Operation]:
    for region in outer.regions:
        for view in region.blocks[0].operations:
            yield view.operation
            yield from _operations_in(view.operation)


class _Mover:
    def __init__(self, ir: Any) -> None:
        self._ir = ir
        # For each transpose back to channels-first that has been added: its operand.
        self._last: dict[Any, Any] = {}

    def visit(self, operation: Operation) -> None:
        ir, name, attributes = self._ir, operation.name, operation.attributes
        if name == "stablehlo.convolution":
            numbers, count = _CHANNELS_FIRST.subn(r"[b, \1, f]", str(attributes["dimension_numbers"]))
            if count == 2:
                attributes["dimension_numbers"] = ir.Attribute.parse(numbers)
                self._move(operation, 1)
        elif name in _ELEMENTWISE and any(operand in self._last for operand in operation.operands):
            if len({operand.type.rank for operand in operation.operands}) == 1:
                self._move(operation, len(operation.operands))
        elif (
            name == "stablehlo.reduce_window"
            and len(operation.results) == 1
            and operation.operands[0] in self._last
        ):
            order = _order(operation.result.type.rank)
            for key in filter(attributes.__contains__, _PER_AXIS):
                attributes[key] = ir.DenseI64ArrayAttr.get([attributes[key][axis] for axis in order])
            if "padding" in attributes:
                pairs = np.array(list(attributes["padding"]), np.int64).reshape(-1, 2)
                attributes["padding"] = ir.DenseElementsAttr.get(pairs[order])
            self._move(operation, 1)

    def lay_out_convolution(self, convolution: Operation) -> None:
        """Gives both operands and the result the one layout that XLA has a fast kernel for."""
        ir, attributes = self._ir, convolution.attributes
        spatial = [str(axis) for axis in range(convolution.result.type.rank - 2)]
        wanted = ["b", *spatial, "f"], [*spatial, "i", "o"], ["b", *spatial, "f"]
        given = _AXES.findall(str(attributes["dimension_numbers"]))
        *orders, of_result = (
            [axes.split(", ").index(axis) for axis in layout]
            for axes, layout in zip(given, wanted, strict=True)
        )
        with ir.InsertionPoint(convolution):
            for place, order in enumerate(orders):
                convolution.operands[place] = self._transpose(convolution.operands[place], order)
        self._reorder_result(convolution, of_result)
        numbers = "#stablehlo.conv<[{}]x[{}]->[{}]>".format(*map(", ".join, wanted))
        attributes["dimension_numbers"] = ir.Attribute.parse(numbers)

    def _move(self, operation: Operation, operands: int) -> None:
        """Makes the operation's first operands and its result channels-last."""
        with self._ir.InsertionPoint(operation):
            for place in range(operands):
                operation.operands[place] = self._channels_last(operation.operands[place])
        self._last[self._reorder_result(operation, _order(operation.result.type.rank))] = operation.result

    def _reorder_result(self, operation: Operation, order: list[int]) -> Any:
        """Gives the transpose back to the old order, which the result's readers now read."""
        result = operation.result
        result.set_type(self._moved_type(result.type, order))
        with self._ir.InsertionPoint.after(operation):
            back = self._transpose(result, np.argsort(order).tolist())
        result.replace_all_uses_except(back, back.owner.operation)
        return back

    def _moved_type(self, type: Any, order: list[int]) -> Any:
        return self._ir.RankedTensorType.get([type.shape[axis] for axis in order], type.element_type)

    def _transpose(self, value: Any, order: list[int]) -> Any:
        type = self._moved_type(value.type, order)
        attributes = {"permutation": self._ir.DenseI64ArrayAttr.get(order)}
        return self._ir.Operation.create("stablehlo.transpose", [type], [value], attributes).result

    def _channels_last(self, value: Any) -> Any:
        # XLA fuses the transpose of a broadcast or a constant into its reader.
        known = self._last.get(value)
        return known or self._transpose(value, _order(value.type.rank))
