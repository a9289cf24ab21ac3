"""Any runtime in a warm subprocess, so that its crash or hang is an error like any other."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from exporter import errors
from exporter._support.disk import full_disk_behind
from exporter.artifact.contents import Artifact
from exporter.errors import ExportError, RuntimeCrash, RuntimeFailure, RuntimeUnavailable, UsageError

from . import BUILT_IN, get_runtime
from .base import Executable, Runtime
from .own_process import is_isolated, mark_isolated
from .worker import START_TIMEOUT, Worker

# How often to check for leaked memory, which would make a later, small call reach the limit.
_CALLS_BETWEEN_LEAK_CHECKS = 50


class IsolatedRuntime(Runtime):
    """`runtime` is a Runtime, or a name for `target` that is looked up only in the subprocess.

    `timeout` is in seconds for each compilation or run, and `memory_limit` in resident bytes. Modules named
    by the runtime's attribute `preload` are imported once, not on each restart. Inside an isolated process,
    a further IsolatedRuntime does nothing.
    """

    def __init__(
        self,
        runtime: Runtime | str,
        timeout: float | None = None,
        memory_limit: int | None = None,
        *,
        target: str = "",
    ) -> None:
        self.runtime, self.target = runtime, target
        self.name = runtime if isinstance(runtime, str) else runtime.name
        self.timeout, self.memory_limit = timeout, memory_limit
        self._worker: Worker | None = None
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._calls = 0
        self._has_started = False
        self._loaded: set[int] = set()
        self._dropped: list[int] = []

    def __reduce__(self) -> tuple[object, ...]:
        make = functools.partial(IsolatedRuntime, target=self.target)
        return make, (self.runtime, self.timeout, self.memory_limit)

    @property
    def preload(self) -> tuple[str, ...]:  # type: ignore[override]
        if not isinstance(self.runtime, str):
            return self.runtime.preload
        # A vendor's code is not even imported outside the subprocess.
        return get_runtime(self.runtime, self.target).preload if self.runtime in BUILT_IN else ()

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        if is_isolated():
            return get_runtime(self.runtime, self.target).load(artifact, options)
        executable = _RemoteExecutable(self, next(self._numbers), artifact, dict(options))
        weakref.finalize(executable, self._dropped.append, executable.number)
        with self._lock:
            self._ensure_loaded(executable)
        return executable

    def start(self) -> None:
        """Have the process ready. Raises RuntimeUnavailable if it cannot be."""
        with self._lock:
            if self._worker is None:
                preload = (__name__, *self.preload)
                self._worker = Worker(f"the runtime {self.name}", _Server, preload)
            if self._worker.running and not self._has_leaked():
                return
            self._loaded.clear()
            try:
                runtime = cloudpickle.dumps(self.runtime)
            except Exception as error:
                advice = 'name it as "package.module:object" instead'
                raise UsageError(f"{self.name} cannot be sent to a subprocess ({error}); {advice}") from error
            try:
                self._worker.start()
                self._request("open", runtime, self.target, timeout=START_TIMEOUT)
            except ExportError as error:
                self._worker.stop()
                if isinstance(error, errors.DiskFull):
                    raise
                if self._has_started:
                    raise RuntimeCrash(f"the runtime {self.name} could not start again: {error}") from None
                if isinstance(error, RuntimeFailure):
                    raise RuntimeUnavailable(f"the runtime {self.name} cannot start: {error}") from None
                raise
            self._has_started = True

    def close(self) -> None:
        """End the process now. It starts again when it is next needed."""
        with self._lock:
            if self._worker:
                self._worker.close()

    def _has_leaked(self) -> bool:
        if self.memory_limit is None or self._worker is None or self._calls < _CALLS_BETWEEN_LEAK_CHECKS:
            return False
        self._calls = 0
        return self._worker.memory() > self.memory_limit / 2

    def _ensure_loaded(self, executable: _RemoteExecutable) -> None:
        self.start()
        if executable.number not in self._loaded:
            artifact = _sendable(executable.artifact)
            executable.notes, executable.precision = self._request(
                "load", executable.number, artifact, executable.options, timeout=self.timeout
            )
            self._loaded.add(executable.number)

    def _run(self, executable: _RemoteExecutable, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            self._ensure_loaded(executable)
            return list(self._request("run", executable.number, list(arrays), timeout=self.timeout))

    def _request(self, method: str, *arguments: object, timeout: float | None) -> Any:
        assert self._worker
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        self._loaded.difference_update(dropped)
        self._calls += 1
        self._worker.send((dropped, method, arguments))
        error, value = self._worker.receive(timeout, self.memory_limit)
        if error:
            raise getattr(errors, error)(value)
        return value


@dataclasses.dataclass(eq=False)
class _RemoteExecutable(Executable):
    """Handles are arrays in the owner's process, so a restart loses no state."""

    runtime: IsolatedRuntime
    number: int
    artifact: Artifact
    options: dict[str, str]

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.runtime._run(self, arguments)


def _sendable(artifact: Artifact) -> Artifact:
    files = {
        name: content if isinstance(content, Path) else artifact.read(name)
        for name, content in artifact.files.items()
    }
    return dataclasses.replace(artifact, files=files, weights=dict(artifact.weights))


class _Server:
    """Answers an IsolatedRuntime's requests, in the subprocess."""

    def __init__(self) -> None:
        mark_isolated()
        self._executables: dict[int, Executable] = {}

    def __call__(self, message: Any, reply: Callable[[Any], None]) -> None:
        dropped, method, arguments = message
        for number in dropped:
            self._executables.pop(number, None)
        try:
            reply((None, getattr(self, method)(*arguments)))
        except ExportError as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            reply((kind.__name__, str(error)))
        except NotImplementedError as error:
            reply((errors.Declined.__name__, f"the runtime declines the program: {error}"))
        except MemoryError as error:
            reply((RuntimeCrash.__name__, f"the runtime ran out of memory: {error}"))
        except Exception as error:
            failure = full_disk_behind(error) or RuntimeFailure(f"{type(error).__name__}: {error}")
            reply((type(failure).__name__, str(failure)))

    def open(self, runtime: bytes, target: str) -> None:
        self._runtime = get_runtime(pickle.loads(runtime), target)

    def load(
        self, number: int, artifact: Artifact, options: Mapping[str, str]
    ) -> tuple[tuple[str, ...], str | None]:
        executable = self._executables[number] = self._runtime.load(artifact, options)
        return executable.notes, executable.precision

    def run(self, number: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._executables[number](arrays)
