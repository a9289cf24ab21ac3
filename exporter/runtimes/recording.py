"""A runtime that keeps the arguments and results of its calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporter.artifact.contents import Artifact

from .base import Executable, Runtime


class Recording(Executable):
    """Keeps what an entry function took and gave."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self.precision = executable, executable.precision
        self.calls: list[tuple[list[np.ndarray], list[np.ndarray]]] = []

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        self.calls.append(([np.array(each) for each in arguments], self._executable(arguments)))
        return self.calls[-1][1]


class Recorder(Runtime):
    """Has a recording of each entry function that it has loaded, in order."""

    def __init__(self, runtime: Runtime) -> None:
        self.name, self._runtime = runtime.name, runtime
        self.recordings: list[Recording] = []

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        self.options = options
        self.recordings.append(Recording(self._runtime.load(artifact, options)))
        return self.recordings[-1]

    @property
    def calls(self) -> list[tuple[list[np.ndarray], list[np.ndarray]]]:
        """Those of the latest function."""
        return self.recordings[-1].calls if self.recordings else []
