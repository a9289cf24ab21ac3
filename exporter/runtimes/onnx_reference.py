"""The reference evaluator of the `onnx` package: NumPy code that follows the specification, and is slow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact
from exporter.artifact.folder import as_folder
from exporter.errors import RuntimeFailure

from .base import Executable, Runtime
from .half_kernels import with_float32_kernels
from .options import THREADS


class _Evaluation(Executable):
    def __init__(self, evaluator: ReferenceEvaluator, artifact: Artifact, notes: tuple[str, ...]) -> None:
        self._evaluator, self.notes = evaluator, notes
        self._inputs = [spec.name for spec in artifact.manifest.inputs]
        self._outputs = [spec.name for spec in artifact.manifest.outputs]

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = dict(zip(self._inputs, arguments, strict=True))
        try:
            with np.errstate(all="ignore"):
                # A result may be a view of an argument or of a stored weight.
                return [np.array(result) for result in self._evaluator.run(self._outputs, feeds)]
        except Exception as error:  # The evaluator lets any of NumPy's errors through.
            raise RuntimeFailure(f"onnx-reference failed: {type(error).__name__}: {error}") from error


class OnnxReference(Runtime):
    name = "onnx-reference"
    preload = ("onnx.reference",)

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        parse_options(self.name, options, [THREADS])
        artifact, notes = with_float32_kernels(artifact, self.name)
        module = artifact.manifest.module
        folder = as_folder(artifact) if f"{module}.data" in artifact.files else None
        try:
            model = onnx.load(folder / module) if folder else onnx.load_from_string(artifact.read(module))
            return _Evaluation(ReferenceEvaluator(model), artifact, notes)
        except Exception as error:
            raise RuntimeFailure(f"onnx-reference cannot load the model: {error}") from error


RUNTIME = OnnxReference()
