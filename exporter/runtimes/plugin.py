"""A vendor's runtime as a Python object with `compile(folder, options)`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from exporter._support.imports import import_object
from exporter.artifact.contents import Artifact
from exporter.artifact.folder import as_folder
from exporter.errors import ExportError, RuntimeFailure, UsageError

from .base import Executable, Runtime
from .vendor_results import validated

ENTRY_POINT_GROUP = "export_mlir.runtimes"


def entry_points() -> dict[str, str]:
    """The installed vendors' runtimes: name -> "package.module:object"."""
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


class PluginRuntime(Runtime):
    """`source` is the object or "package.module:object". In the second form it is pickled by name."""

    def __init__(self, source: Any, name: str | None = None, directory: str | None = None) -> None:
        self._source, self._directory = source, directory or os.getcwd()
        if isinstance(source, str):
            self.name, vendor = name or source, import_object(source, "runtime", self._directory)
        else:
            label = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
            self.name, vendor = name or str(label), source
        if isinstance(vendor, type) and not _has_static_compile(vendor):
            with _blaming(self.name, "start"):
                vendor = vendor()
        if not isinstance(vendor, Runtime) and not callable(getattr(vendor, "compile", None)):
            raise UsageError(f"{self.name} is not a runtime: it has no method compile(folder, options)")
        self._vendor = vendor

    def __reduce__(self) -> tuple[object, ...]:
        return PluginRuntime, (self._source, self.name, self._directory)

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        if isinstance(self._vendor, Runtime):
            return self._vendor.load(artifact, options)
        folder = as_folder(artifact)
        with _blaming(self.name, "compile"):
            function = self._vendor.compile(folder, dict(options))
        if not callable(function):
            raise RuntimeFailure(f"{self.name}: compile() returned {type(function).__name__}, not a function")
        return _PluginExecutable(self.name, artifact, function)


class _PluginExecutable(Executable):
    def __init__(self, name: str, artifact: Artifact, function: Callable[[list[np.ndarray]], object]) -> None:
        # Holding the artifact keeps its temporary folder alive.
        self._name, self._artifact, self._function = name, artifact, function

    def put(self, array: np.ndarray) -> np.ndarray:
        # The array may be the model's own weight, which a vendor's code must not be able to change.
        return np.array(array, order="C")

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _blaming(self._name, "run"):
            results = self._function(list(arguments))
        return validated(self._name, self._artifact.manifest, arguments, results)


def _has_static_compile(cls: type) -> bool:
    found = next((vars(base)["compile"] for base in cls.__mro__ if "compile" in vars(base)), None)
    return isinstance(found, (staticmethod, classmethod))


@contextlib.contextmanager
def _blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        raise RuntimeFailure(f"{name} failed to {action}: {type(error).__name__}: {error}") from error
