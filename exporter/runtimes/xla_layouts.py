"""Keeps activations channels-last from one convolution to the next, as XLA's CPU kernels have them.

XLA would transpose before and after every convolution, and compute what lies between them channels-first.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .refinement import Module, Operation, main_function

_CHANNELS_FIRST = re.compile(r"\[b, f, (\d(?:, \d)*)\]")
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
        mover = _Mover(ir)
        for view in list(main_function(module).regions[0].blocks[0].operations):
            mover.visit(view.operation)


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

    def _move(self, operation: Operation, operands: int) -> None:
        """Makes the operation's first operands and its result channels-last."""
        ir, result = self._ir, operation.result
        with ir.InsertionPoint(operation):
            for place in range(operands):
                operation.operands[place] = self._channels_last(operation.operands[place])
        before = result.type
        result.set_type(self._moved_type(before))
        with ir.InsertionPoint.after(operation):
            back = self._transpose(result, before, [0, before.rank - 1, *range(1, before.rank - 1)])
        result.replace_all_uses_except(back, back.owner.operation)
        self._last[back] = result

    def _moved_type(self, type: Any) -> Any:
        return self._ir.RankedTensorType.get(
            [type.shape[axis] for axis in _order(type.rank)], type.element_type
        )

    def _transpose(self, value: Any, type: Any, order: list[int]) -> Any:
        attributes = {"permutation": self._ir.DenseI64ArrayAttr.get(order)}
        return self._ir.Operation.create("stablehlo.transpose", [type], [value], attributes).result

    def _channels_last(self, value: Any) -> Any:
        # XLA fuses the transpose of a broadcast or a constant into its reader.
        known = self._last.get(value)
        return known or self._transpose(value, self._moved_type(value.type), _order(value.type.rank))
