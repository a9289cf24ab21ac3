"""Reads and cuts ONNX."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from exporter.artifact.contents import Artifact, Content
from exporter.artifact.folder import as_folder

from .parts import Module, Node, Operation, TensorType


@functools.cache
def dtype_name(element_type: int) -> str:
    return str(helper.tensor_dtype_to_np_dtype(element_type).name)


def tensor_types(graph: onnx.GraphProto) -> dict[str, TensorType]:
    """Of a graph whose shapes have been inferred."""
    types = {
        each.name: TensorType(dtype_name(each.data_type), tuple(each.dims)) for each in graph.initializer
    }
    for value in (*graph.input, *graph.value_info, *graph.output):
        if (tensor := value.type.tensor_type).elem_type:
            sizes = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
            types[value.name] = TensorType(
                dtype_name(tensor.elem_type), sizes if tensor.HasField("shape") else None
            )
    return types


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(str(np.float32(value))) if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int) else "..."


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _name(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (node.domain, node.op_type)))


def _described(graph: onnx.GraphProto, outer: Mapping[str, TensorType]) -> Iterator[list[Operation]]:
    """For each node, its operation and then those of its subgraphs."""
    types = {**outer, **tensor_types(graph)}
    makers = {name: _name(node) for node in graph.node for name in node.output if name}
    for node in graph.node:
        attributes = {each.name: _plain(helper.get_attribute_value(each)) for each in node.attribute}
        if "to" in attributes and not node.domain:
            attributes["to"] = dtype_name(attributes["to"])
        origin = {entry.key: entry.value for entry in node.metadata_props}
        operation = Operation(
            _name(node),
            tuple(types[name] for name in node.input if name in types),
            tuple(types[name] for name in node.output if name in types),
            attributes,
            tuple(makers[name] for name in node.input if name in makers),
            origin.get("source", ""),
            origin.get("module", ""),
        )
        inner = (each for subgraph in _subgraphs(node) for each in _described(subgraph, types))
        yield [operation, *itertools.chain.from_iterable(inner)]


def onnx_operations(binary: bytes) -> list[Operation]:
    return list(
        itertools.chain.from_iterable(_described(onnx.shape_inference.infer_shapes(binary).graph, {}))
    )


def _walk(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for subgraph in _subgraphs(node):
        for inner in subgraph.node:
            yield from _walk(inner)


class OnnxModule(Module):
    """Initializers stay initializers in a cut, and dynamic sizes stay dynamic."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._artifact = artifact
        self._model = onnx.shape_inference.infer_shapes(artifact.read(artifact.manifest.module))
        graph = self._model.graph
        self.inputs, self.outputs = ([value.name for value in each] for each in (graph.input, graph.output))
        self.types = tensor_types(graph)
        self._protos: dict[Node, onnx.NodeProto] = {}
        for proto, (operation, *inner) in zip(graph.node, _described(graph, {}), strict=True):
            reads = tuple(name for each in _walk(proto) for name in each.input if name)
            makes = tuple(filter(None, proto.output))
            is_support = proto.op_type == "Constant" or not all(name in self.types for name in makes)
            self._protos[Node(operation, tuple(inner), reads, makes, is_support)] = proto
        self.nodes = list(self._protos)

    def _write(
        self,
        nodes: Sequence[Node],
        arguments: Sequence[str],
        results: Sequence[str],
        names: Mapping[str, str],
        values: Mapping[str, np.ndarray],
    ) -> dict[str, Content]:
        # The same names in every cut make an engine's error the same for one cause.
        numbers = itertools.count()
        renamed = collections.defaultdict(lambda: f"v{next(numbers)}", {"": "", **names})
        read = {name for node in nodes for name in node.reads}
        graph = helper.make_graph(
            [self._protos[node] for node in nodes],
            "main",
            [self._declared(name, values) for name in arguments],
            [self._declared(name, values) for name in results],
            [tensor for tensor in self._model.graph.initializer if tensor.name in read],
        )
        _rename(graph, renamed, itertools.count())
        model = self._model_of(graph)
        for tensor in model.graph.initializer:
            if onnx.external_data_helper.uses_external_data(tensor):
                onnx.load_external_data_for_model(model, str(as_folder(self._artifact)))
        binary = model.SerializeToString()
        return {self._manifest.module: binary, self._manifest.text_file or "model.onnxtxt": _printer(binary)}

    def _write_bodies(self, node: Node, support: Sequence[Node]) -> Iterator[bytes]:
        outer = self._model.graph
        for body in _subgraphs(self._protos[node]):
            nodes = [*(self._protos[each] for each in support), *body.node]
            stored = [*outer.initializer, *body.initializer]
            graph = helper.make_graph(nodes, "main", [*outer.input, *body.input], body.output, stored)
            yield self._model_of(graph).SerializeToString()

    def _model_of(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        return helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )

    def _declared(self, name: str, values: Mapping[str, np.ndarray]) -> onnx.ValueInfoProto:
        dtype, shape = self.types[name]
        if shape is None and name in values:
            shape = (None,) * values[name].ndim
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _printer(binary: bytes) -> Content:
    return lambda: onnx.printer.to_text(onnx.load_from_string(binary)).encode() + b"\n"


def _rename(graph: onnx.GraphProto, names: Mapping[str, str], numbers: Iterator[int]) -> None:
    for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        value.name = names[value.name]
    for node in graph.node:
        node.input[:], node.output[:] = ([names[name] for name in each] for each in (node.input, node.output))
        node.name = f"{node.op_type}_{next(numbers)}"
        del node.metadata_props[:]
        for subgraph in _subgraphs(node):
            _rename(subgraph, names, numbers)
