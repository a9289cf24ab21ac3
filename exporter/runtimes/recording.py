"""A runtime that keeps the arguments and results of its calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporter.artifact.contents import Artifact

from .base import Executable, Runtime


class Recorder(Runtime, Executable):
    """Keeps what the entry function of the latest program took and gave."""

    def __init__(self, runtime: Runtime) -> None:
        self.name, self._runtime = runtime.name, runtime
        self.calls: list[tuple[list[np.ndarray], list[np.ndarray]]] = []

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        self._executable, self.calls, self.options = self._runtime.load(artifact, options), [], options
        self.precision = self._executable.precision
        return self

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        self.calls.append(([np.array(each) for each in arguments], self._executable(arguments)))
        return self.calls[-1][1]
