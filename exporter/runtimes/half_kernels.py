"""Runs half-precision ONNX on a CPU engine that has few kernels for it.

Left to itself, ONNX Runtime refuses bfloat16, and skips the rounding of float16 between operators, even where
the model casts. So each operator computes in float32, and its results are rounded to the half type.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING

from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeFailure, RuntimeUnavailable

if TYPE_CHECKING:  # Serving needs the package only for half-precision programs.
    import onnx

_FLOAT, _HALVES = 1, (10, 16)  # ONNX's numbers for float32, float16 and bfloat16.
# These copy or reinterpret elements, and have kernels for every type.
_KEPT = frozenset({
    "BitCast", "Cast", "Concat", "Constant", "Gather", "GatherElements", "Identity", "If", "Loop", "Reshape",
    "Scan", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip


def with_float32_kernels(artifact: Artifact, runtime: str) -> tuple[Artifact, tuple[str, ...]]:
    """The artifact to load in place of this one, and a note if the two differ."""
    if not artifact.manifest.half_arithmetic:
        return artifact, ()
    try:
        import onnx
    except ImportError:
        raise RuntimeUnavailable("a half-precision ONNX program needs the package onnx") from None
    module = artifact.manifest.module
    try:
        model = onnx.shape_inference.infer_shapes(artifact.read(module))
    except Exception as error:  # Protobuf's errors and ONNX's share no base.
        raise RuntimeFailure(f"{runtime} cannot load the model: {error}") from error
    if not _widen(model.graph, ChainMap(), (f"float32 kernel {number}" for number in itertools.count())):
        return artifact, ()
    widened = dataclasses.replace(artifact, files={**artifact.files, module: model.SerializeToString()})
    return widened, (f"{runtime} ran each half-precision operator in float32, and rounded its results",)


def _widen(graph: onnx.GraphProto, types: MutableMapping[str, int], names: Iterator[str]) -> bool:
    """Works in place, and says whether anything changed."""
    import onnx

    for value in (*graph.input, *graph.value_info, *graph.output):
        types[value.name] = value.type.tensor_type.elem_type
    types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    nodes, wide, has_changed = [], dict[str, str](), False
    for node in graph.node:
        for attribute in node.attribute:
            has_changed |= attribute.HasField("g") and _widen(attribute.g, ChainMap({}, types), names)
        after = []
        takes_half = any(types.get(name) in _HALVES for name in node.input)
        if takes_half and not node.domain and node.op_type not in _KEPT:
            for at, name in enumerate(node.input):
                if types.get(name) in _HALVES:
                    if name not in wide:
                        wide[name] = next(names)
                        nodes.append(onnx.helper.make_node("Cast", [name], [wide[name]], to=_FLOAT))
                    node.input[at] = wide[name]
            for at, name in enumerate(node.output):
                if types.get(name) in _HALVES:
                    node.output[at] = next(names)
                    after.append(onnx.helper.make_node("Cast", [node.output[at]], [name], to=types[name]))
        nodes += [onnx.NodeProto.FromString(node.SerializeToString()), *after]
    del graph.node[:]
    graph.node.extend(nodes)
    return has_changed or bool(wide)
