"""A runtime whose user has said what its arithmetic is."""

from __future__ import annotations

from collections.abc import Mapping

from exporter.artifact.contents import Artifact
from exporter.errors import UsageError

from . import RUNTIME_PRECISIONS
from .base import Executable, Runtime


def with_precision(runtime: Runtime, precision: str | None) -> Runtime:
    """The runtime, with executables that say that they compute float32 in `precision`."""
    if precision is None:
        return runtime
    if precision not in RUNTIME_PRECISIONS:
        raise UsageError(f"unknown runtime precision {precision!r}; use {', '.join(RUNTIME_PRECISIONS)}")
    return _WithPrecision(runtime, RUNTIME_PRECISIONS[precision])


class _WithPrecision(Runtime):
    def __init__(self, runtime: Runtime, precision: str) -> None:
        self._runtime, self._precision = runtime, precision
        self.name, self.keeps_files = runtime.name, runtime.keeps_files

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        executable = self._runtime.load(artifact, options)
        executable.precision = self._precision
        return executable
