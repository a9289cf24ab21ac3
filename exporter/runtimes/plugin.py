"""A vendor's runtime as a Python object with `compile(folder, options)`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from exporter._support.disk import full_disk_behind
from exporter._support.imports import import_object
from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact
from exporter.errors import Declined, ExportError, RuntimeFailure, UsageError

from .base import Executable, Runtime
from .options import TIMEOUT
from .own_process import is_isolated
from .vendor_folder import VendorFolder
from .vendor_results import validated
from .vendor_thread import VendorThread

Result = TypeVar("Result")

ENTRY_POINT_GROUP = "export_mlir.runtimes"


def entry_points() -> dict[str, str]:
    """The installed vendors' runtimes: name -> "package.module:object"."""
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


class PluginRuntime(Runtime):
    """`source` is the object or "package.module:object". In the second form it is pickled by name.

    The option `timeout` limits each compilation and each call, in seconds. The vendor gets that option too.
    """

    def __init__(self, source: Any, name: str | None = None, directory: str | None = None) -> None:
        self._source, self._directory = source, directory or os.getcwd()
        if isinstance(source, str):
            self.name, vendor = name or source, import_object(source, "runtime", self._directory)
        else:
            label = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
            self.name, vendor = name or str(label), source
        self._thread = VendorThread(self.name)
        if isinstance(vendor, type) and not _has_static_compile(vendor):
            vendor = self._call(vendor, "start", _timeout(self.name, {}))
        if not isinstance(vendor, Runtime) and not callable(getattr(vendor, "compile", None)):
            raise UsageError(f"{self.name} is not a runtime: it has no method compile(folder, options)")
        self._vendor = vendor

    def __reduce__(self) -> tuple[object, ...]:
        return PluginRuntime, (self._source, self.name, self._directory)

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        if isinstance(self._vendor, Runtime):
            return self._vendor.load(artifact, options)
        return _PluginExecutable(self, artifact, options)

    def _call(self, function: Callable[[], Result], action: str, timeout: float | None) -> Result:
        def blamed() -> Result:
            with _blaming(self.name, action):
                return function()

        return blamed() if timeout is None else self._thread.call(blamed, action, timeout)


def _timeout(name: str, options: Mapping[str, str]) -> float | None:
    """None in a runtime's own subprocess, unless a limit is asked for: its owner has one, and can kill it."""
    if is_isolated() and TIMEOUT.name not in options:
        return None
    return parse_options(name, options, [TIMEOUT], flag_prefix="")[TIMEOUT]


class _PluginExecutable(Executable):
    def __init__(self, runtime: PluginRuntime, artifact: Artifact, options: Mapping[str, str]) -> None:
        self._runtime, self._manifest, self._options = runtime, artifact.manifest, dict(options)
        self._timeout = _timeout(runtime.name, options)
        self._folder = VendorFolder(artifact)
        self._compiled_from: Path | None = None
        self._folder.use(self._compile)

    def _compile(self, folder: Path) -> None:
        runtime = self._runtime
        compile = functools.partial(runtime._vendor.compile, folder, dict(self._options))
        function = runtime._call(compile, "compile", self._timeout)
        if not callable(function):
            raise RuntimeFailure(
                f"{runtime.name}: compile() returned {type(function).__name__}, not a function"
            )
        self._function, self._compiled_from = function, folder

    def put(self, array: np.ndarray) -> np.ndarray:
        # The array may be the model's own weight, which a vendor's code must not be able to change.
        return np.array(array, order="C")

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._folder.use(lambda folder: self._run(folder, arguments))

    def _run(self, folder: Path, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if folder != self._compiled_from:
            self._compile(folder)
        name, manifest = self._runtime.name, self._manifest
        # A vendor may update the state in place, and then fail.
        given = [
            array.copy() if spec.name in manifest.signature.updates else array
            for spec, array in zip(manifest.inputs, arguments, strict=True)
        ]
        # The results may be lazy, or in a buffer that the next call reuses, so the same turn reads them.
        return self._runtime._call(
            lambda: validated(name, manifest, arguments, self._function(given)), "run", self._timeout
        )


def _has_static_compile(cls: type) -> bool:
    found = next((vars(base)["compile"] for base in cls.__mro__ if "compile" in vars(base)), None)
    return isinstance(found, (staticmethod, classmethod))


@contextlib.contextmanager
def _blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except NotImplementedError as error:
        raise Declined(f"{name} declines the program: {error}".removesuffix(": ")) from error
    except (Exception, SystemExit) as error:
        if full_disk := full_disk_behind(error):
            raise full_disk from error
        raise RuntimeFailure(f"{name} failed to {action}: {type(error).__name__}: {error}") from error
