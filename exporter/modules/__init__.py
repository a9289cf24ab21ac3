"""Emitted modules, read back in the target's own terms: their operations, and parts cut out of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exporter.artifact.contents import Artifact

from .parts import Module, Node, Operation, TensorType

__all__ = [
    "COMPUTE_NOTHING",
    "Module",
    "Node",
    "Operation",
    "TensorType",
    "can_cut",
    "operations",
    "read_module",
]

COMPUTE_NOTHING = ("Identity", "tosa.const_shape")


def can_cut(format: str) -> bool:
    """Not tpu-top, which names its tensors in locations, and keeps its weights in a file of their own."""
    return format in ("onnx", "stablehlo", "linalg", "tosa")


def operations(module_file: str, content: bytes) -> list[Operation]:
    """Every operation, those in regions and subgraphs too."""
    # Both readers are slow to import, and a caller needs only one.
    if module_file.endswith(".onnx"):
        from .onnx import onnx_operations

        return onnx_operations(content)
    from .mlir import mlir_operations

    return mlir_operations(content)


def read_module(artifact: Artifact, arguments: Sequence[np.ndarray]) -> Module:
    """The entry function, for a call with these arguments."""
    if artifact.manifest.module.endswith(".onnx"):
        from .onnx import OnnxModule

        return OnnxModule(artifact)
    from .mlir import MlirModule

    return MlirModule(artifact, [argument.shape for argument in arguments])
