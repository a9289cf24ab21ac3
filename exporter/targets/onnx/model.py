"""Assembles the model, checks it, and lays out its files."""

from __future__ import annotations

import hashlib

import numpy as np
import onnx
import onnx_ir

from exporter import ir
from exporter._support.settings import switch
from exporter.artifact.contents import Content
from exporter.artifact.packing import pack_nibbles
from exporter.artifact.weights import row_major_chunks
from exporter.errors import UsageError
from exporter.targets.base import Entry

from .builder import Builder, Module, Tensor, annotate
from .emitter import emit_graph
from .opsets import lowest_ir_version

MODEL_FILE = "model.onnx"
TEXT_FILE = "model.onnxtxt"
DATA_FILE = "model.onnx.data"

SINGLE_FILE = switch("single_file")

_LARGEST_INLINE_ELEMENTS = 63  # More than any list of sizes has, which shape inference must read.
_ALIGNMENT = 4096  # The specification asks for a page, so that a runtime can map each tensor.
_LARGEST_PROTOBUF = 2**31 - 1


def write_model(entry: Entry, opset: int, single_file: bool) -> dict[str, Content]:
    graph = entry.graph
    passed = [value.name for value in graph.inputs if value.name not in entry.embedded]
    module = Module([*passed, *entry.output_names], entry.embedded, opset)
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
    model = onnx_ir.Model(main, ir_version=lowest_ir_version(module.opsets[""]), producer_name="export-mlir")
    proto = onnx_ir.to_proto(model)
    _check(proto)
    del proto.graph.input[len(inputs) :]
    if single_file or (entry.shared_files is not None and not entry.embedded):
        return _single_file(proto, large)
    data = (
        _DataFile(False)
        if entry.shared_files is None
        else entry.shared_files.setdefault(DATA_FILE, _DataFile(True))
    )
    for tensor, array in large.items():
        data.store(_declare(proto.graph, tensor, array), _packed(array))
    binary = proto.SerializeToString()
    files: dict[str, Content] = {MODEL_FILE: binary, TEXT_FILE: lambda: _text(binary)}
    return {**files, DATA_FILE: data.buffers} if data.buffers else files


def _check(proto: onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ir.IRError(f"the ONNX checker rejects the model: {error}") from error


def _declare(graph: onnx.GraphProto, tensor: Tensor, array: np.ndarray) -> onnx.TensorProto:
    return graph.initializer.add(name=tensor.name, dims=array.shape, data_type=tensor.dtype)


def _packed(array: np.ndarray) -> np.ndarray:
    """ONNX packs int4 across the rows of a tensor."""
    if ir.DType.of(array.dtype).bits > 4:
        return array
    return pack_nibbles(np.resize(array, array.size + array.size % 2))


class _DataFile:
    """Its `buffers` are the arrays themselves, which are not copied. A shared file holds equal data once."""

    def __init__(self, is_shared: bool) -> None:
        self.buffers: list[bytes | np.ndarray] = []
        self._is_shared, self._end, self._offsets = is_shared, 0, dict[bytes | int, int]()

    def store(self, stored: onnx.TensorProto, array: np.ndarray) -> None:
        key = _digest(array) if self._is_shared else len(self.buffers)
        if key not in self._offsets:
            if gap := -self._end % _ALIGNMENT:
                self.buffers.append(bytes(gap))
            self.buffers.append(array)
            self._offsets[key] = self._end + gap
            self._end += gap + array.nbytes
        stored.data_location = onnx.TensorProto.EXTERNAL
        for name, text in (("location", DATA_FILE), ("offset", self._offsets[key]), ("length", array.nbytes)):
            stored.external_data.add(key=name, value=str(text))


def _digest(array: np.ndarray) -> bytes:
    digest = hashlib.sha256()
    for chunk in row_major_chunks(array):
        digest.update(chunk)
    return digest.digest()


def _single_file(proto: onnx.ModelProto, tensors: dict[Tensor, np.ndarray]) -> dict[str, Content]:
    declared = [_declare(proto.graph, tensor, array) for tensor, array in tensors.items()]
    without_data = proto.SerializeToString()
    # Each tensor's data also takes a tag and two longer lengths.
    total = len(without_data) + sum(array.nbytes + 16 for array in tensors.values())
    if total > _LARGEST_PROTOBUF:
        raise UsageError(
            f"the model takes {total >> 20} MB, and one ONNX file holds 2 GB; leave out single_file"
        )
    for stored, array in zip(declared, tensors.values(), strict=True):
        stored.raw_data = _packed(array).tobytes()
    return {MODEL_FILE: proto.SerializeToString(), TEXT_FILE: lambda: _text(without_data)}


def _text(binary: bytes) -> bytes:
    return onnx.printer.to_text(onnx.ModelProto.FromString(binary)).encode() + b"\n"
