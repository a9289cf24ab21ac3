"""TOSA on Arm's reference model, after Arm's own validation. Each step is a program of the tosa toolchain."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from exporter._support.scratch import ScratchFolder
from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import TensorSpec
from exporter.errors import RuntimeFailure
from exporter.runtimes.toolchains import locate, run_program

from .base import Executable, Runtime
from .options import THREADS, TIMEOUT

_TARGET = "specification_version=1.0 profiles=pro_int,pro_fp level=8k"
# An extension is allowed only where the manifest's notices name it.
_EXTENSIONS = ("bf16", "controlflow")


def serialize(artifact: Artifact, target: str, timeout: float = TIMEOUT.default) -> bytes:
    """The module as a TOSA flatbuffer, if it is valid for these profiles and this level."""
    tools = locate("tosa")
    checks = f"--tosa-attach-target={target}", "--tosa-validate=strict-op-spec-alignment"
    with ScratchFolder("tosa") as folder:
        (folder / "model.mlir").write_bytes(artifact.read(artifact.manifest.module))
        for program, *words in (
            ("tosa-opt", "model.mlir", *checks, "-o", "valid.mlir"),
            ("tosa-translate", "--serialize", "valid.mlir", "-o", "model.tosa"),
        ):
            run_program([tools.program(program), *words], timeout=timeout, cwd=folder)
        return (folder / "model.tosa").read_bytes()


class _Reference(Executable):
    def __init__(self, artifact: Artifact, timeout: float) -> None:
        manifest = artifact.manifest
        self._tools, self._timeout, self._outputs = locate("tosa"), timeout, manifest.outputs
        named = [
            name for name in _EXTENSIONS if any(f"{name} extension" in notice for notice in manifest.notices)
        ]
        self._serialized = serialize(
            artifact, _TARGET + f" extensions={','.join(named)}" * bool(named), timeout
        )

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._outputs:
            return []
        inputs = [f"TosaInput_{index}" for index in range(len(arguments))]
        outputs = [f"TosaOutput_{index}" for index in range(len(self._outputs))]
        description = {
            "tosa_file": "model.tosa",
            "ifm_name": inputs,
            "ifm_file": [f"{name}.npy" for name in inputs],
            "ofm_name": outputs,
            "ofm_file": [f"{name}.npy" for name in outputs],
        }
        with ScratchFolder("tosa") as folder:
            (folder / "model.tosa").write_bytes(self._serialized)
            (folder / "desc.json").write_text(json.dumps(description))
            for name, array in zip(inputs, arguments, strict=True):
                np.save(
                    folder / name,
                    np.asarray(array.view(np.int8) if array.dtype == np.uint8 else array, order="C"),
                )
            words = "--test_desc", "./desc.json", "--tosa_level", "EIGHTK"
            run_program(
                [self._tools.program("tosa_reference_model"), *words], timeout=self._timeout, cwd=folder
            )
            return [
                _read(folder / f"{name}.npy", spec) for name, spec in zip(outputs, self._outputs, strict=True)
            ]


def _read(path: Path, spec: TensorSpec) -> np.ndarray:
    try:
        return np.load(path).view(spec.numpy_dtype).reshape(spec.static_shape)
    except (OSError, ValueError) as error:
        raise RuntimeFailure(f"the reference model gave no usable {spec.name}: {error}") from None


class TosaReference(Runtime):
    """Options: `timeout`, in seconds for each program that it starts."""

    name = "tosa-reference"

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        return _Reference(artifact, parse_options(self.name, options, [THREADS, TIMEOUT])[TIMEOUT])


RUNTIME = TosaReference()
