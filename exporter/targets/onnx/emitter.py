"""Walks an IR graph and applies the table's rule to each node."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from exporter import ir
from exporter.targets.rules import data_type

from .builder import Builder, Tensor, annotate
from .facts import Facts
from .opsets import LATER_OPERATORS
from .table import RULES


@functools.lru_cache(maxsize=256)
def _metadata(origin: ir.Origin) -> dict[str, str]:
    fields = {
        "source": f"{origin.file}:{origin.line}" if origin.file else "",
        "module": origin.module,
        "aten": origin.aten,
        "pass": "backward" if origin.backward else "",
    }
    # A file name may hold bytes that are not UTF-8, which protobuf refuses.
    return {key: text.encode(errors="replace").decode() for key, text in fields.items() if text}


def emit_graph(b: Builder, graph: ir.Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Add the graph's nodes to the builder, and return its results."""
    emitter = _Emitter(b, graph, arguments)
    for node in graph.nodes:
        emitter.emit(node)
    return [emitter.whole(value) for value in graph.outputs]


class _Emitter:
    """A broadcast is put off until a rule needs the whole tensor, which most never do."""

    def __init__(self, b: Builder, graph: ir.Graph, arguments: Sequence[Tensor]) -> None:
        self.b = b
        self.facts = Facts(graph)
        self.tensors = dict(zip(graph.inputs, arguments, strict=True))
        self.smaller: dict[ir.Value, ir.Shape] = {}  # The real shapes of tensors that await a broadcast.
        for value, tensor in self.tensors.items():
            b.define_symbols(tensor, value.shape)

    def stored_shape(self, value: ir.Value) -> ir.Shape:
        return self.smaller.get(value, value.shape)

    def grown(self, value: ir.Value, shape: ir.Shape) -> Tensor:
        b, tensor = self.b, self.tensors[value]
        if shape == self.stored_shape(value):
            return tensor
        return annotate(b.shared("Expand", tensor, b.sizes(shape)), shape, value.dtype)

    def whole(self, value: ir.Value) -> Tensor:
        return self.grown(value, value.shape) if value in self.smaller else self.tensors[value]

    def broadcasting_operands(self, node: ir.Node) -> tuple[list[Tensor], ir.Shape]:
        """The operands, as small as they may be, and the shape that the result then has."""
        shapes = [self.stored_shape(value) for value in node.inputs]
        if node.op.elementwise:
            return [self.tensors[value] for value in node.inputs], _joined(shapes)
        # A matrix product broadcasts only its batch axes.
        shapes = [shape[:-2] + value.shape[-2:] for shape, value in zip(shapes, node.inputs, strict=True)]
        operands = [self.grown(value, shape) for value, shape in zip(node.inputs, shapes, strict=True)]
        return operands, _joined([shape[:-2] for shape in shapes]) + node.output.shape[-2:]

    def emit(self, node: ir.Node) -> None:
        b = self.b
        if node.is_a("broadcast"):
            self.tensors[node.output] = self.tensors[node.inputs[0]]
            self.smaller[node.output] = self.stored_shape(node.inputs[0])
            return
        rule, narrow = RULES[node.op.name], data_type(node)
        wide = RULES.computes_at(node, LATER_OPERATORS["BitCast"] if node.is_a("bitcast") else b.opset)
        assert wide is not None
        b.node, b.dtype, b.facts, b.metadata = node, wide, self.facts, _metadata(node.origin)
        b.tensor_of = self.whole
        if (rule.broadcasts or node.op.elementwise) and any(value in self.smaller for value in node.inputs):
            operands, self.smaller[node.output] = self.broadcasting_operands(node)
        else:
            operands = [self.whole(value) for value in node.inputs]
        if wide is not narrow:
            pairs = zip(node.inputs, operands, strict=True)
            operands = [
                self.widened(operand, wide) if value.dtype is narrow else operand for value, operand in pairs
            ]
        results = rule.emit(b, *operands, **node.attrs)
        for value, tensor in zip(
            node.outputs, [results] if isinstance(results, Tensor) else results, strict=True
        ):
            if wide is not narrow and value.dtype is narrow:
                tensor = b.cast(tensor, narrow)
            if tensor.type is None:
                annotate(tensor, self.stored_shape(value), value.dtype)
            self.tensors[value] = tensor
            if value not in self.smaller:
                b.define_symbols(tensor, value.shape)

    def widened(self, tensor: Tensor, dtype: ir.DType) -> Tensor:
        number = self.b.number_of(tensor)
        return self.b.cast(tensor, dtype) if number is None else self.b.scalar(number, dtype)


def _joined(shapes: Sequence[ir.Shape]) -> ir.Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
