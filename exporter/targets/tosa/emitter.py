"""The pieces that TOSA's rules are made of. Reshapes and broadcasts wait until an operation needs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import DType
from exporter.targets.mlir import LONGEST_BOOL_CONSTANT, GraphEmitter


@dataclass(frozen=True)
class Tensor:
    """`source`, reshaped to `stored` and then repeated along the axes where `shape` is larger."""

    source: mlir.Value
    dtype: DType
    stored: ir.Shape
    shape: ir.Shape

    @staticmethod
    def of(source: mlir.Value, dtype: DType) -> Tensor:
        shape = tuple(source.type.shape)
        return Tensor(source, dtype, shape, shape)

    def broadcast(self, shape: ir.Shape) -> Tensor:
        return Tensor(self.source, self.dtype, (1,) * (len(shape) - len(self.stored)) + self.stored, shape)


class Emitter(GraphEmitter):
    def graph(self, graph: ir.Graph, arguments: Sequence[Tensor | mlir.Value]) -> list[mlir.Value]:
        """From MLIR values to MLIR values. Each result is its own, since the serialised form names it."""
        given = [
            argument if isinstance(argument, Tensor) else Tensor.of(argument, value.dtype)
            for argument, value in zip(arguments, graph.inputs, strict=True)
        ]
        taken, results = {tensor.source for tensor in given}, []
        for tensor in super().graph(graph, given):
            value = self.value(tensor)
            results.append(self._operation("identity", value.type, value) if value in taken else value)
            taken.add(value)
        return results

    def _operation(
        self, name: str, type: mlir.Type, *operands: mlir.Value, **attributes: mlir.Attribute
    ) -> mlir.Value:
        return self.builder.operation("tosa." + name, [type], operands, attributes).result

    def op(
        self,
        name: str,
        shape: ir.Shape,
        dtype: DType,
        /,
        *operands: Tensor | mlir.Value,
        **attributes: mlir.Attribute,
    ) -> Tensor:
        values = [self.value(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        result = self._operation(name, self.builder.tensor(shape, dtype), *values, **attributes)
        return Tensor(result, dtype, shape, shape)

    def elementwise(
        self,
        name: str,
        dtype: DType,
        *operands: Tensor,
        extra: Sequence[Tensor] = (),
        **attributes: mlir.Attribute,
    ) -> Tensor:
        """TOSA broadcasts the operands itself."""
        small = [dataclasses.replace(operand, shape=operand.stored) for operand in operands]
        shape = ir.broadcast_shapes(*(operand.shape for operand in small))
        return self.op(name, shape, dtype, *small, *extra, **attributes).broadcast(operands[0].shape)

    def value(self, x: Tensor) -> mlir.Value:
        def made(name: str, shape: ir.Shape, operand: mlir.Value, sizes: Sequence[ir.Size]) -> mlir.Value:
            type = self.builder.tensor(shape, x.dtype)
            return self.once(
                (name, operand, shape), lambda: self._operation(name, type, operand, self.sizes(sizes))
            )

        value = x.source
        if tuple(value.type.shape) != x.stored:
            value = made("reshape", x.stored, value, x.stored)
        if x.stored != x.shape:
            value = made(
                "tile", x.shape, value, [want // have for have, want in zip(x.stored, x.shape, strict=True)]
            )
        return value

    def reshape(self, x: Tensor, shape: Sequence[ir.Size]) -> Tensor:
        shape = tuple(shape)
        return Tensor(x.source if x.stored == x.shape else self.value(x), x.dtype, shape, shape)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        shape = tuple(x.shape[axis] for axis in permutation)
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("transpose", shape, x.dtype, x, perms=self.builder.integers(permutation, "i32"))

    def slice(self, x: Tensor, starts: ir.Shape, shape: ir.Shape) -> Tensor:
        return (
            x
            if shape == x.shape
            else self.op("slice", shape, x.dtype, x, self.sizes(starts), self.sizes(shape))
        )

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else self.elementwise("cast", dtype, x)

    def constant(self, array: np.ndarray) -> Tensor:
        dtype = DType.of(array.dtype)
        if dtype is DType.BOOL and array.size > LONGEST_BOOL_CONSTANT:
            return self.cast(self.constant(array.astype(np.int8)), dtype)
        return self.op("const", array.shape, dtype, values=self.builder.dense(array))

    def filled(self, number: float, dtype: DType, shape: ir.Shape = (1,)) -> Tensor:
        """A constant that is stored at that shape, as zero points and shifts must be."""
        array = np.array(number, dtype.numpy)
        attribute = self.builder.dense(array, shape)
        return self.once(attribute, lambda: self.op("const", shape, dtype, values=attribute))

    def like(self, x: Tensor, number: float) -> Tensor:
        return self.filled(number, x.dtype, (1,) * len(x.shape)).broadcast(x.shape)

    def sizes(self, sizes: Sequence[ir.Size]) -> mlir.Value:
        builder, count = self.builder, len(sizes)

        def make() -> mlir.Value:
            listed = f"[{', '.join(map(str, sizes))}]" if count else ""
            values = builder.parse(f"dense<{listed}> : tensor<{count}xindex>")
            return self._operation("const_shape", builder.parse_type(f"!tosa.shape<{count}>"), values=values)

        return self.once(("sizes", *sizes), make)

    def axis(self, axis: int) -> mlir.Attribute:
        return self.builder.integer(axis, "i32")
