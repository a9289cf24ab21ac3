"""Lists the operations in an emitted module, with the tensors that each computes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exporter.ir import DType

if TYPE_CHECKING:  # Both are slow to import, and a profile needs only one.
    import onnx
    from iree.compiler import ir as mlir

# These only hold a module together.
_STRUCTURE = re.compile(r"(builtin|func)\..*|.*\.(return|yield|condition|const_shape)|Identity")
_MLIR_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+)")
_MLIR_DTYPES = {repr(dtype): dtype for dtype in DType} | {"i1": DType.BOOL, "ui8": DType.U8}
_MLIR_PLACE = re.compile(r'"([^"]*)":(\d+):\d+')


@dataclass(frozen=True)
class Operation:
    name: str
    results: tuple[tuple[int, DType | None], ...]  # The rank and the dtype of each.
    place: str


def operations(module_file: str, content: bytes) -> list[Operation]:
    found = _onnx_operations(content) if module_file.endswith(".onnx") else _mlir_operations(content)
    return [operation for operation in found if not _STRUCTURE.fullmatch(operation.name)]


def is_operation(module_file: str, name: str) -> bool:
    """False only where it is certain that nothing has this name."""
    if module_file.endswith(".onnx"):
        import onnx

        return "." in name or onnx.defs.has(name)
    from iree.compiler import ir as mlir

    context = _mlir_context()
    try:
        context.get_dialect_descriptor(name.partition(".")[0])
    except (ValueError, mlir.MLIRError):
        return "." in name
    return bool(context.is_registered_operation(name))


@functools.cache
def _mlir_context() -> mlir.Context:
    from iree.compiler import ir as mlir

    context = mlir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    return context


def _mlir_operations(text: bytes) -> list[Operation]:
    from iree.compiler import ir as mlir

    found = []

    def note(operation: mlir.Operation) -> mlir.WalkResult:
        tensors = (_MLIR_TENSOR.match(str(result.type)) for result in operation.results)
        results = tuple((tensor[1].count("x"), _MLIR_DTYPES.get(tensor[2])) for tensor in tensors if tensor)
        place = _MLIR_PLACE.search(str(operation.location))
        found.append(Operation(operation.name, results, f"{place[1]}:{place[2]}" if place else ""))
        return mlir.WalkResult.ADVANCE

    module = mlir.Module.parse(text, _mlir_context())
    module.operation.walk(note)
    return found


def _onnx_operations(binary: bytes) -> Iterator[Operation]:
    import onnx

    def walk(graph: onnx.GraphProto) -> Iterator[Operation]:
        types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            known = [types[name] for name in node.output if name in types and types[name].elem_type]
            dtypes = (onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name for tensor in known)
            held = {dtype.value: dtype for dtype in DType if dtype is not DType.I64}  # Sizes are int64.
            results = tuple(
                (len(tensor.shape.dim), held.get(name)) for tensor, name in zip(known, dtypes, strict=True)
            )
            place = next((entry.value for entry in node.metadata_props if entry.key == "source"), "")
            yield Operation(".".join(filter(None, (node.domain, node.op_type))), results, place)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return walk(onnx.shape_inference.infer_shapes(onnx.load_from_string(binary)).graph)
