"""TPU-MLIR's interpreter of the `top` dialect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact

from .base import Executable, Runtime
from .options import THREADS, TIMEOUT
from .tpu.workspace import Workspace


class TpuInterpreter(Runtime):
    name = "tpu-interpreter"

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        return _Interpreted(Workspace(artifact, parse_options(self.name, options, [THREADS, TIMEOUT])))


class _Interpreted(Executable):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        workspace.open_interpreter()

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._workspace.interpret(arguments)


RUNTIME = TpuInterpreter()
