"""The pieces that StableHLO's rules are made of: operations, constants, sizes and small regions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType
from exporter.targets.base import Entry
from exporter.targets.mlir import LONGEST_BOOL_CONSTANT, GraphEmitter, ModuleBuilder, RuleTable, identity

COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
# An emitted decomposition's name and result types, or None while its body is being emitted.
Function: TypeAlias = tuple[str, list[mlir.Type]] | None


class Emitter(GraphEmitter):
    def __init__(self, builder: ModuleBuilder, rules: RuleTable, functions: dict[Hashable, Function]) -> None:
        super().__init__(builder, rules)
        self.functions = functions  # The decompositions that the module already has.

    def op(
        self, name: str, result: ir.Value | mlir.Type, /, *operands: mlir.Value, **attributes: mlir.Attribute
    ) -> mlir.Value:
        """`result` is the IR value that this computes, or an MLIR type."""
        type = self.builder.type_of(result) if isinstance(result, ir.Value) else result
        return self.builder.operation("stablehlo." + name, [type], operands, attributes).result

    def compare(
        self, direction: str, result: ir.Value | mlir.Type, left: mlir.Value, right: mlir.Value
    ) -> mlir.Value:
        attribute = self.builder.parse(f"#stablehlo<comparison_direction {direction}>")
        return self.op("compare", result, left, right, comparison_direction=attribute)

    def end(self, *values: mlir.Value) -> None:
        self.builder.operation("stablehlo.return", [], values)

    def constant(self, array: np.ndarray) -> mlir.Value:
        if array.dtype == bool and array.size > LONGEST_BOOL_CONSTANT:
            flags = self.builder.tensor(array.shape, DType.BOOL)
            return self.op("convert", flags, self.constant(array.astype(np.int8)))
        attribute = self.builder.dense(array)
        return self.op("constant", attribute.type, value=attribute)

    def scalar(self, number: float, dtype: DType) -> mlir.Value:
        return self.once((number, dtype), lambda: self.constant(np.array(number, dtype.numpy)))

    def identity(self, combine: str, dtype: DType) -> mlir.Value:
        return self.scalar(identity(combine, dtype), dtype)

    def combining(
        self, name: str, node: ir.Node, combine: str, *operands: mlir.Value, **attributes: mlir.Attribute
    ) -> mlir.Value:
        """An operation whose region combines two elements."""
        result, scalar = self.builder.type_of(node.output), self.builder.tensor((), node.output.dtype)
        operation = self.builder.operation("stablehlo." + name, [result], operands, attributes, regions=1)
        with self.builder.block(operation.regions[0], [scalar, scalar]) as (old, new):
            self.end(new if combine == "set" else self.op(COMBINERS[combine], scalar, old, new))
        return operation.result

    def argument_attributes(self, entry: Entry) -> dict[str, dict[str, mlir.Attribute]]:
        types = {value.name: value.type for value in entry.graph.inputs}
        return {
            name: {"tf.aliasing_output": self.builder.integer(index, "i32")}
            for index, name in entry.updates.items()
            if types[name] == entry.graph.outputs[index].type
        }

    def size_constant(self, number: int) -> mlir.Value:
        return self.scalar(number, DType.I64)

    def axis_size(self, tensor: mlir.Value, axis: int) -> mlir.Value:
        narrow, wide = (self.builder.tensor((), dtype) for dtype in (DType.I32, DType.I64))
        size = self.op("get_dimension_size", narrow, tensor, dimension=self.builder.integer(axis))
        return self.op("convert", wide, size)

    def size_operation(self, name: str, left: mlir.Value, right: mlir.Value) -> mlir.Value:
        if name != "floordiv":
            return self.op(COMBINERS.get(name, "divide"), left.type, left, right)
        # Division truncates, so first take off the remainder that has the divisor's sign.
        type = left.type
        rest = self.op("add", type, self.op("remainder", type, left, right), right)
        whole = self.op("subtract", type, left, self.op("remainder", type, rest, right))
        return self.op("divide", type, whole, right)

    def sizes(self, sizes: Sequence[ir.Size]) -> mlir.Value:
        """The sizes as a vector."""

        def make() -> mlir.Value:
            if ir.is_static(sizes):
                return self.constant(np.array(sizes, np.int64))
            vector = self.builder.tensor((len(sizes),), DType.I64)
            if len(sizes) == 1:
                return self.op("reshape", vector, self.size(sizes[0]))
            parts = [self.sizes([size]) for size in sizes]
            return self.op("concatenate", vector, *parts, dimension=self.builder.integer(0))

        return self.once(("sizes", *sizes), make)

    def iota(self, shape: ir.Shape, axis: int, dtype: DType) -> mlir.Value:
        type, dimension = self.builder.tensor(shape, dtype), self.builder.integer(axis)
        if ir.is_static(shape):
            return self.op("iota", type, iota_dimension=dimension)
        return self.op("dynamic_iota", type, self.sizes(shape), iota_dimension=dimension)
