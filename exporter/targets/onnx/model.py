"""Assembles the model, checks it, and lays out its files."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir

from exporter import ir
from exporter.artifact.contents import Content
from exporter.targets.base import Entry

from .builder import Builder, Module, Tensor, annotate
from .emitter import emit_graph

MODEL_FILE = "model.onnx"
TEXT_FILE = "model.onnxtxt"
DATA_FILE = "model.onnx.data"

_IR_VERSIONS = {23: 11, 26: 13}  # The oldest that has each opset.
_LARGEST_INLINE_ELEMENTS = 63  # More than any list of sizes has, which shape inference must read.
_ALIGNMENT = 64


def write_model(entry: Entry) -> dict[str, Content]:
    graph = entry.graph
    module = Module([*(value.name for value in graph.inputs), *entry.output_names])
    arguments = [
        module.initializer(value.name, entry.embedded[value.name])
        if value.name in entry.embedded
        else annotate(Tensor(name=value.name), value.shape, value.dtype)
        for value in graph.inputs
    ]
    b = Builder(module)
    results = list(zip(emit_graph(b, graph, arguments), (value.type for value in graph.outputs), strict=True))
    b.metadata = {}
    inputs = [tensor for tensor in arguments if tensor not in module.initializers]
    main = b.finish("main", inputs, results, entry.output_names)
    main.opset_imports.update(module.opsets)

    large = {}
    for tensor, array in module.initializers.items():
        if tensor.uses() and array.size > _LARGEST_INLINE_ELEMENTS:
            large[tensor] = array
        elif tensor.uses():
            tensor.const_value = onnx_ir.Tensor(np.asarray(array, order="C"), name=tensor.name)
            main.register_initializer(tensor)
    # The checker would look for the data file, so it sees the large tensors as inputs.
    main.inputs.extend(large)
    model = onnx_ir.Model(main, ir_version=_IR_VERSIONS[module.opsets[""]], producer_name="export-mlir")
    proto = onnx_ir.to_proto(model)
    _check(proto)
    del proto.graph.input[len(inputs) :]
    buffers = _store_externally(proto.graph, large)

    binary = proto.SerializeToString()
    files: dict[str, Content] = {MODEL_FILE: binary, TEXT_FILE: lambda: _text(binary)}
    return {**files, DATA_FILE: buffers} if buffers else files


def _check(proto: onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ir.IRError(f"the ONNX checker rejects the model: {error}") from error


def _store_externally(graph: onnx.GraphProto, tensors: dict[Tensor, np.ndarray]) -> list[bytes | memoryview]:
    """Add the initializers, and return the data file as views of the arrays' own memory."""
    buffers: list[bytes | memoryview] = []
    end = 0
    for tensor, array in tensors.items():
        if gap := -end % _ALIGNMENT:
            buffers.append(bytes(gap))
        buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        stored = graph.initializer.add(name=tensor.name, dims=array.shape, data_type=tensor.dtype)
        stored.data_location = onnx.TensorProto.EXTERNAL
        for key, text in (("location", DATA_FILE), ("offset", end + gap), ("length", array.nbytes)):
            stored.external_data.add(key=key, value=str(text))
        end += gap + array.nbytes
    return buffers


def _text(binary: bytes) -> bytes:
    return onnx.printer.to_text(onnx.ModelProto.FromString(binary)).encode() + b"\n"
