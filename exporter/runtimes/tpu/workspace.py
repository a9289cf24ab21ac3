"""An artifact laid out for TPU-MLIR, which reads and writes in the folder that it runs in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from exporter._support.scratch import ScratchFolder
from exporter._support.settings import Options
from exporter.artifact.contents import Artifact
from exporter.errors import ArtifactError, RuntimeUnavailable, UsageError
from exporter.runtimes.options import THREADS, TIMEOUT
from exporter.runtimes.toolchains import locate

from .host import Host, Model

# The bits of an integer that each of the chip's float types holds exactly.
EXACT_BITS = {"F32": 24, "F16": 11, "BF16": 8}
_INTERPRETER = Host("TPU-MLIR's interpreter")


class Workspace:
    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.timeout, self.threads = options[TIMEOUT], options[THREADS]
        self.tools = locate("tpu")
        self.manifest = artifact.manifest
        self._scratch = ScratchFolder("tpu")
        self.folder = self._scratch.path
        for name in artifact.files:
            (self.folder / name).write_bytes(artifact.read(name))
        self.module = self.folder / self.manifest.module
        text = self.module.read_text(errors="replace")
        self.inputs, self.outputs, self.integers = (
            _listed(text, key) for key in ("inputs", "outputs", "integers")
        )
        if (len(self.inputs), len(self.outputs)) != (len(self.manifest.inputs), len(self.manifest.outputs)):
            raise ArtifactError(
                f"the inputs and outputs that {self.module.name} lists differ from the manifest's"
            )
        self._interpreted = self.model("interpreter", "pymlir", self.module)

    def model(self, kind: str, library: str, file: Path) -> Model:
        return Model(kind, library, file, self.timeout, self.threads)

    def named(self, arguments: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        for spec, array in zip(self.manifest.inputs, arguments, strict=True):
            if array.shape != tuple(spec.shape):
                raise UsageError(f"{spec.name} has shape {list(array.shape)}, not {list(spec.shape)}")
        return dict(zip(self.inputs, arguments, strict=True))

    @property
    def results(self) -> list[tuple[str, tuple[int, ...]]]:
        return [
            (name, spec.static_shape) for name, spec in zip(self.outputs, self.manifest.outputs, strict=True)
        ]

    def open_interpreter(self) -> None:
        _INTERPRETER.open(self._interpreted)

    def interpret(self, arguments: Sequence[np.ndarray], mode: str = "F32") -> list[np.ndarray]:
        """Refuses a call in which an integer is too large for the mode's floats to hold exactly."""
        results, sizes = _INTERPRETER.run(
            self._interpreted, self.named(arguments), self.results, self.integers
        )
        for name, size in sizes.items():
            if not size < 2 ** EXACT_BITS[mode]:
                raise RuntimeUnavailable(
                    f"tpu-top holds integers as {mode} floats, exact only below 2^{EXACT_BITS[mode]}, "
                    f"and the integer tensor {name} reaches {size:.9g}"
                )
        return results


def _listed(text: str, key: str) -> list[str]:
    found = re.search(rf"^module .*?\bexporter\.{key} = \[(.*?)\]", text, re.MULTILINE | re.DOTALL)
    if found is None:
        raise ArtifactError(f"the module has no attribute exporter.{key}")
    return re.findall(r'"([^"]*)"', found[1])
