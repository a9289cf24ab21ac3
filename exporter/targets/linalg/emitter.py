"""The pieces that linalg's rules are made of: scalars, sizes, destinations and structured operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from iree.compiler import ir as mlir
from iree.compiler._mlir_libs._mlirDialectsLinalg import fill_builtin_region

from exporter import ir
from exporter.ir import DType
from exporter.passes.reshapes import kept_axes
from exporter.targets.mlir import LONGEST_BOOL_CONSTANT, GraphEmitter, ModuleBuilder, RuleTable

# For each axis of an operand: a loop's number, None for the first element, or affine text.
Access: TypeAlias = Sequence[int | str | None]

_DYNAMIC = mlir.ShapedType.get_dynamic_size()
_SIZE_OPERATIONS = {
    "add": "addi", "mul": "muli", "min": "minsi", "max": "maxsi", "div": "divui", "floordiv": "floordivsi",
}  # fmt: skip


class Emitter(GraphEmitter):
    """Sizes and positions have the type `index`."""

    def __init__(self, builder: ModuleBuilder, rules: RuleTable) -> None:
        super().__init__(builder, rules)
        self._tensors: dict[ir.Value, mlir.Value] = {}

    @property
    def index(self) -> mlir.Type:
        return self.builder.parse_type("index")

    def arith(self, name: str, *operands: mlir.Value) -> mlir.Value:
        return self.builder.value(f"arith.{name}", operands[-1].type, *operands)

    def constant(self, array: np.ndarray) -> mlir.Value:
        if array.dtype == bool and array.size > LONGEST_BOOL_CONSTANT:
            flags = self.builder.tensor(array.shape, DType.BOOL)
            return self.builder.value("arith.trunci", flags, self.constant(array.astype(np.int8)))
        attribute = self.builder.dense(array)
        return self.builder.value("arith.constant", attribute.type, value=attribute)

    def scalar(self, number: float, dtype: DType) -> mlir.Value:
        def make() -> mlir.Value:
            type = self.builder.element(dtype)
            if dtype.is_float:
                attribute = mlir.FloatAttr.get(type, float(number))
            else:
                attribute = self.builder.integer(int(number), str(type))
            return self.builder.value("arith.constant", type, value=attribute)

        return self.once((repr(number), dtype), make)

    def element(self, value: ir.Value, tensor: mlir.Value) -> mlir.Value:
        """The one element of a tensor, as a scalar."""
        if node := value.made_by("constant"):
            return self.scalar(node.attrs["value"].item(), value.dtype)
        return self.extract(tensor, [self.size(0)] * value.rank)

    def extract(self, tensor: mlir.Value, place: Iterable[mlir.Value]) -> mlir.Value:
        return self.builder.value("tensor.extract", tensor.type.element_type, tensor, *place)

    def read(self, value: ir.Value, place: Sequence[mlir.Value]) -> mlir.Value:
        """An element, from behind any slices: IREE cannot compile a gather from rows with gaps."""
        if cut := value.made_by("slice"):
            moves = zip(place, cut.attrs["steps"], cut.attrs["starts"], strict=True)
            moved = [
                self.arith("addi", self.arith("muli", index, self.size(step)), self.size(start))
                for index, step, start in moves
            ]
            return self.read(cut.inputs[0], moved)
        if (reshape := value.made_by("reshape")) and (source := reshape.inputs[0]).made_by("slice"):
            kept = kept_axes(source.shape, value.shape)
            if kept is not None:
                inner = [place[kept[axis]] if axis in kept else self.size(0) for axis in range(source.rank)]
                return self.read(source, inner)
        return self.extract(self._tensors[value], place)

    def graph(self, graph: ir.Graph, arguments: Sequence[mlir.Value]) -> list[mlir.Value]:
        self._tensors.update(zip(graph.inputs, arguments, strict=True))
        return super().graph(graph, arguments)

    def size_constant(self, number: int) -> mlir.Value:
        return self.builder.value("arith.constant", self.index, value=self.builder.integer(number, "index"))

    def axis_size(self, tensor: mlir.Value, axis: int) -> mlir.Value:
        return self.builder.value("tensor.dim", self.index, tensor, self.size(axis))

    def size_operation(self, name: str, left: mlir.Value, right: mlir.Value) -> mlir.Value:
        return self.arith(_SIZE_OPERATIONS[name], left, right)

    def position(self, axis: int) -> mlir.Value:
        """Inside a `linalg.generic`, the index along one of its loops."""
        dim = self.builder.integer(axis)
        return self.once(("position", axis), lambda: self.builder.value("linalg.index", self.index, dim=dim))

    def clamped(self, number: mlir.Value, size: ir.Size) -> mlir.Value:
        """An integer as an index below `size`, so that an index out of range cannot read other memory."""
        place = self.builder.value("arith.index_cast", self.index, number)
        return self.arith("minui", place, self.size(size - 1))

    def mixed(self, sizes: ir.Shape) -> tuple[mlir.Attribute, list[mlir.Value]]:
        """Sizes as MLIR lists them: an attribute of the fixed ones, and operands for the rest."""
        fixed = self.builder.integers(size if isinstance(size, int) else _DYNAMIC for size in sizes)
        return fixed, [self.size(size) for size in sizes if not isinstance(size, int)]

    def segmented(
        self,
        name: str,
        results: Sequence[mlir.Type],
        segments: Sequence[Sequence[mlir.Value]],
        regions: int = 0,
        **attrs: mlir.Attribute,
    ) -> mlir.Operation:
        """An operation with several lists of operands."""
        attrs["operandSegmentSizes"] = self.builder.integers(map(len, segments), "i32")
        return self.builder.operation(
            name, results, [operand for part in segments for operand in part], attrs, regions
        )

    def cast(self, tensor: mlir.Value, type: mlir.Type) -> mlir.Value:
        """A guard can make a dynamic size equal to a fixed one, which MLIR's types tell apart."""
        return tensor if tensor.type == type else self.builder.value("tensor.cast", type, tensor)

    def adopt(self, value: ir.Value, result: mlir.Value) -> mlir.Value:
        self._tensors[value] = self.cast(result, self.builder.type_of(value))
        return self._tensors[value]

    def empty(self, shape: ir.Shape, dtype: DType) -> mlir.Value:
        type = self.builder.tensor(shape, dtype)
        return self.once(
            (shape, dtype), lambda: self.builder.value("tensor.empty", type, *self.mixed(shape)[1])
        )

    def filled(self, shape: ir.Shape, dtype: DType, number: mlir.Value) -> mlir.Value:
        return self.named("fill", [self.scalar(number, dtype)], self.empty(shape, dtype))

    def named(
        self, name: str, inputs: Sequence[mlir.Value], start: mlir.Value, **attributes: mlir.Attribute
    ) -> mlir.Value:
        operation = self.segmented(f"linalg.{name}", [start.type], [inputs, [start]], 1, **attributes)
        fill_builtin_region(operation)
        return operation.result

    def maps(self, rank: int, accesses: Iterable[Access]) -> mlir.Attribute:

        def term(loop: int | str | None) -> str:
            return "0" if loop is None else f"d{loop}" if isinstance(loop, int) else loop

        loops = ", ".join(map(term, range(rank)))
        listed = (f"affine_map<({loops}) -> ({', '.join(map(term, access))})>" for access in accesses)
        return self.builder.parse(f"[{', '.join(listed)}]")

    def generic(
        self,
        inputs: Sequence[tuple[mlir.Value, Access]],
        starts: Sequence[mlir.Value],
        body: Callable[..., Sequence[mlir.Value]],
        reductions: int = 0,
    ) -> list[mlir.Value]:
        """Loops over the results' axes, then over `reductions` more. Each input comes with its access."""
        rank, tensors = starts[0].type.rank, [tensor for tensor, _ in inputs]
        kinds = ["#linalg.iterator_type<parallel>"] * rank + ["#linalg.iterator_type<reduction>"] * reductions
        operation = self.segmented(
            "linalg.generic",
            [start.type for start in starts],
            [tensors, starts],
            regions=1,
            indexing_maps=self.maps(
                len(kinds), [access for _, access in inputs] + [range(rank)] * len(starts)
            ),
            iterator_types=self.builder.parse(f"[{', '.join(kinds)}]"),
        )
        with self.block(
            operation.regions[0], [tensor.type.element_type for tensor in (*tensors, *starts)]
        ) as elements:
            self.builder.operation("linalg.yield", [], body(*elements))
        return list(operation.results)
