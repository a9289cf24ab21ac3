"""ONNX on OpenVINO's CPU plug-in. Options: `threads`, and `precision` (f32, bf16 or f16)."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporter._support.settings import choice, parse_options
from exporter.artifact.contents import Artifact
from exporter.artifact.folder import locate
from exporter.errors import RuntimeFailure, RuntimeUnavailable

from .base import Executable, Runtime
from .options import THREADS

_TELEMETRY = "openvino_telemetry"


def _import_openvino() -> Any:
    """Hides the telemetry package, through which an import of OpenVINO would report its use to Intel."""
    is_hidden = sys.modules.setdefault(_TELEMETRY, None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError:
        raise RuntimeUnavailable("the runtime openvino needs: pip install 'export-mlir[openvino]'") from None
    finally:
        if is_hidden:
            del sys.modules[_TELEMETRY]


openvino = _import_openvino()

# Without a stated precision, OpenVINO computes float32 in bfloat16 on processors that have it.
_PRECISIONS = {"f32": None, "bf16": "bfloat16", "f16": "float16"}
_PRECISION = choice("precision", _PRECISIONS)
_core = functools.cache(openvino.Core)


def _summary(error: Exception) -> str:
    """OpenVINO's messages begin with a trail through its own source files."""
    lines = [
        line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception from")
    ]
    return "\n".join(line[:400] for line in lines[:8])


class _Request(Executable):
    def __init__(self, compiled: Any, artifact: Artifact, files: object) -> None:
        self._request, self._manifest = compiled.create_infer_request(), artifact.manifest
        # OpenVINO may map the data file, and drops an input that nothing reads.
        self._files = files
        self._ports = {name: port for port in compiled.inputs for name in port.names}

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            for spec, array in zip(self._manifest.inputs, arguments, strict=True):
                if (port := self._ports.get(spec.name)) is not None:
                    tensor = openvino.Tensor(port.element_type, list(array.shape))
                    if array.size:
                        tensor.data.reshape(-1).view(np.uint8)[:] = (
                            np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                        )
                    self._request.set_tensor(port, tensor)
            self._request.infer(share_outputs=True)
            results = zip(self._manifest.outputs, self._request.output_tensors, strict=True)
            return [_copy_of(tensor, spec.numpy_dtype) for spec, tensor in results]
        except RuntimeError as error:
            raise RuntimeFailure(f"openvino failed: {_summary(error)}") from None


def _copy_of(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """NumPy sees OpenVINO's bfloat16 as float16."""
    if not tensor.size:
        return np.empty(tuple(tensor.shape), dtype)
    return np.array(tensor.data.view(dtype) if tensor.element_type == openvino.Type.bf16 else tensor.data)


class OpenVino(Runtime):
    name = "openvino"
    keeps_files = False

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        given = parse_options(self.name, options, [THREADS, _PRECISION])
        settings = {
            "INFERENCE_PRECISION_HINT": given[_PRECISION],
            "INFERENCE_NUM_THREADS": given[THREADS] or 0,
        }
        # By default it would also round the activations of products with half-precision weights to int8.
        settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "ENABLE_CPU_PINNING": False}
        module = artifact.manifest.module
        files = locate(artifact, private=True) if f"{module}.data" in artifact.files else None
        try:
            model = _core().read_model(files.stamp.folder / module if files else artifact.read(module))
            executable = _Request(_core().compile_model(model, "CPU", settings), artifact, files)
        except RuntimeError as error:
            raise RuntimeFailure(f"openvino cannot load the model: {_summary(error)}") from None
        executable.precision = _PRECISIONS[given[_PRECISION]]
        return executable


RUNTIME = OpenVino()
