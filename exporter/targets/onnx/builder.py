"""Builds ONNX graphs: nodes, constants, and the tensors that hold dynamic sizes."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike

from exporter import ir
from exporter.passes.stored import Weight

from .departures import FUSED_NAN_TESTS
from .facts import Facts
from .opsets import LATER_OPERATORS, element_type

Tensor: TypeAlias = onnx_ir.Value

_LARGEST_SHARED_BYTES = 1024
# Before this opset, reductions other than ReduceSum take their axes as an attribute.
_AXES_OPERAND_OPSET = 18


def annotate(tensor: Tensor, shape: ir.Shape, dtype: ir.DType) -> Tensor:
    tensor.type = onnx_ir.TensorType(element_type(dtype))
    tensor.shape = onnx_ir.Shape([size if isinstance(size, int) else _size_name(size) for size in shape])
    return tensor


_size_name = functools.lru_cache(maxsize=1024)(str)


class Module:
    """What the graphs of one model share. Every initializer lives in the outermost graph."""

    def __init__(self, entry_names: Iterable[str], weight_names: Iterable[str], opset: int) -> None:
        self.opset, self.opsets = opset, {"": opset}
        self.initializers: dict[Tensor, np.ndarray] = {}
        self._entry_names, self._weight_names = set(entry_names), set[str]()
        self._reserved = {*self._entry_names, *weight_names}
        self._numbers = itertools.count()
        self._constants: dict[Hashable, Tensor] = {}

    def fresh_name(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._reserved:
            pass
        return name

    def initializer(self, name: str, array: np.ndarray) -> Tensor:
        tensor = annotate(Tensor(name=name), array.shape, ir.DType.of(array.dtype))
        self.initializers[tensor] = array
        return tensor

    def weight(self, weight: Weight) -> Tensor:
        is_free = weight.name not in self._weight_names and weight.name not in self._entry_names
        self._weight_names.add(weight.name)
        return self.initializer(weight.name if is_free else self.fresh_name(weight.name), weight.array)

    def constant(self, array: np.ndarray) -> Tensor:
        if array.nbytes > _LARGEST_SHARED_BYTES:
            return self.initializer(self.fresh_name("constant"), array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(self.fresh_name("constant"), array)
        return self._constants[key]


class Builder:
    """One graph. `b.Add(x, y)` adds an Add node; a list among the operands is a vector of sizes."""

    # Set before each rule runs: its node, the type that it computes in, and what is known of its graph.
    node: ir.Node
    dtype: ir.DType
    facts: Facts
    # The whole tensor of any earlier value of that graph.
    tensor_of: Callable[[ir.Value], Tensor]

    def __init__(self, module: Module, outer: Builder | None = None) -> None:
        self.module, self.opset = module, module.opset
        # The operator, the operand and the axes of each reduction's result.
        self.reductions: dict[Tensor, tuple[str, Tensor, Sequence[int]]] = {}
        self._splits: dict[Hashable, Sequence[Tensor]] = {}
        self.metadata: dict[str, str] = outer.metadata if outer else {}
        self._nodes: list[onnx_ir.Node] = []
        self._axes: ChainMap[str, tuple[Tensor, int]] = outer._axes.new_child() if outer else ChainMap()
        self._shared: ChainMap[Hashable, Tensor] = outer._shared.new_child() if outer else ChainMap()

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attrs: self.add(op_type, operands, attrs)[0]

    def add(
        self,
        op_type: str,
        operands: Sequence[Tensor | Sequence[ir.Size] | None],
        attrs: Mapping[str, ir.Attribute],
        results: int = 1,
        domain: str = "",
    ) -> Sequence[Tensor]:
        if domain:
            self.module.opsets.setdefault(domain, 1)
        elif op_type in LATER_OPERATORS:
            self.module.opsets[""] = max(self.module.opsets[""], LATER_OPERATORS[op_type])
        inputs = [
            operand if operand is None or isinstance(operand, Tensor) else self.sizes(operand)
            for operand in operands
        ]
        stem = op_type.lower()
        outputs = [Tensor(name=self.module.fresh_name(stem)) for _ in range(results)]
        attributes = onnx_ir.convenience.convert_attributes(attrs) if attrs else ()
        node = onnx_ir.Node(
            domain,
            op_type,
            inputs,
            attributes,
            outputs=outputs,
            name=outputs[0].name,
            metadata_props=self.metadata,
        )
        self._nodes.append(node)
        return outputs

    def shared(self, op_type: str, *operands: Tensor, **attrs: ir.Attribute) -> Tensor:
        """A node that is added only once, however often it is asked for."""
        key = (op_type, operands, tuple(attrs.items()))
        if key not in self._shared:
            self._shared[key] = self.add(op_type, operands, attrs)[0]
        return self._shared[key]

    def scalar(self, number: ArrayLike, dtype: ir.DType | None = None) -> Tensor:
        return self.module.constant(np.array(number, (dtype or self.dtype).numpy))

    def number_of(self, x: Tensor) -> float | None:
        """The value of a scalar initializer."""
        known = self.module.initializers.get(x)
        return known.item() if known is not None and known.ndim == 0 else None

    def is_nan(self, x: Tensor) -> Tensor:
        return self.Not(self.Equal(x, x)) if FUSED_NAN_TESTS.applies() else self.IsNaN(x)

    def reduce(self, op_type: str, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        if self.opset < _AXES_OPERAND_OPSET and op_type != "ReduceSum":
            (result,) = self.add(op_type, [x], {"axes": list(axes), "keepdims": int(keepdims)})
        else:
            (result,) = self.add(op_type, [x, axes], {"keepdims": int(keepdims)})
        self.reductions[result] = op_type, x, axes
        return result

    def split(self, x: Tensor, axis: int, sizes: tuple[ir.Size, ...]) -> Sequence[Tensor]:
        if (key := (x, axis, sizes)) not in self._splits:
            self._splits[key] = self.add("Split", [x, sizes], {"axis": axis}, results=len(sizes))
        return self._splits[key]

    def cast(self, x: Tensor, dtype: ir.DType) -> Tensor:
        return self.shared("Cast", x, to=int(element_type(dtype)))

    def define_symbols(self, tensor: Tensor, shape: ir.Shape) -> None:
        """A symbol is read from the first tensor that has it as the size of an axis."""
        for axis, size in enumerate(shape):
            if isinstance(size, ir.SymSize) and isinstance(name := ir.sizes.to_json(size), str):
                self._axes.setdefault(name, (tensor, axis))

    def sizes(self, sizes: Sequence[ir.Size]) -> Tensor:
        """An int64 vector."""
        if ir.is_static(sizes):
            return self.module.constant(np.array(sizes, np.int64))
        key = tuple(sizes)
        if key not in self._shared:
            parts = [self._size(size) for size in sizes]
            self._shared[key] = parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)
        return self._shared[key]

    def size(self, size: ir.Size) -> Tensor:
        """An int64 scalar."""
        if isinstance(size, int):
            return self.scalar(size, ir.DType.I64)
        return self.shared("Squeeze", self.sizes([size]), self.sizes([0]))

    def _size(self, size: ir.Size) -> Tensor:
        def leaf(term: int | str) -> Tensor:
            if isinstance(term, int):
                return self.sizes([term])
            if term not in self._axes:
                raise ir.IRError(f"the size {term} is used before any tensor's shape defines it")
            tensor, axis = self._axes[term]
            return self.shared("Shape", tensor, start=axis, end=axis + 1)

        def floordiv(top: Tensor, bottom: Tensor) -> Tensor:
            # Div truncates, and Mod has the divisor's sign.
            return self.shared("Div", self.shared("Sub", top, self.shared("Mod", top, bottom)), bottom)

        plain = {name: functools.partial(self.shared, name.title()) for name in ("add", "mul", "min", "max")}
        return ir.sizes.fold(size, leaf, {**plain, "floordiv": floordiv})

    def finish(
        self,
        name: str,
        inputs: Sequence[Tensor],
        results: Sequence[tuple[Tensor, ir.TensorType]],
        names: Sequence[str] = (),
    ) -> onnx_ir.Graph:
        """The graph. Each result gets a node of its own here, and nodes that rules bypassed are left out."""
        unclaimed = {output for node in self._nodes for output in node.outputs}
        outputs = []
        for tensor, type in results:
            output = tensor if tensor in unclaimed else self.Identity(tensor)
            unclaimed.discard(output)
            outputs.append(annotate(output, type.shape, type.dtype))
        for output, output_name in zip(outputs, names, strict=False):
            output.name = output_name
        wanted = set(outputs)
        kept = []
        for node in reversed(self._nodes):
            if any(output in wanted or output.uses() for output in node.outputs):
                kept.append(node)
            else:
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
        return onnx_ir.Graph(inputs, outputs, nodes=reversed(kept), name=name)
