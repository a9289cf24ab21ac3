"""What a runtime is: it compiles an artifact's text and runs it on arrays."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeUnavailable

# A tensor in a runtime's own form, which only that runtime looks into.
Handle: TypeAlias = Any


class Executable(abc.ABC):
    """A compiled entry function.

    Values that outlive a call, such as weights, stay in the runtime's own form: `put` makes such a handle,
    `run` takes and gives handles, and `get` reads one. `run` leaves its arguments as they were, unless
    `consumes_weights`. It never writes to an array that was given to `put`, unless `overwrites_arrays`.
    """

    # What the user should know about this compilation, one line each.
    notes: tuple[str, ...] = ()
    # What float32 is computed in, if that is narrower: "tf32", "bfloat16" or "float16".
    precision: str | None = None
    # Whether a `run` that succeeds may use up the handles of the weights that its results update.
    consumes_weights = False
    # Whether an update of disposable state is written into the array that its argument was `put` from.
    overwrites_arrays = False
    # Whether several threads may be in `run` at once.
    thread_safe = False

    def put(self, array: np.ndarray) -> Handle:
        return array

    def get(self, handle: Handle) -> np.ndarray:
        return np.asarray(handle)

    @abc.abstractmethod
    def run(self, arguments: Sequence[Handle]) -> list[Handle]:
        """Run on all the entry's arguments, in order. A failure is a RuntimeFailure."""

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        handles = [self.put(array.copy() if self.overwrites_arrays else array) for array in arrays]
        return [self.get(result) for result in self.run(handles)]


class Runtime(abc.ABC):
    """Compiles artifacts. A vendor may write a `VendorRuntime` instead."""

    name: str
    # Heavy modules that are safe to import before a fork. An isolated runtime then restarts without them.
    preload: tuple[str, ...] = ()
    # False if `load` takes its own copy of the artifact's files, and never looks at them again.
    keeps_files = True

    @abc.abstractmethod
    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        """Compile the artifact. Every runtime honours the option `threads` if it can."""


def require_one_device(artifact: Artifact, runtime: str) -> None:
    if artifact.manifest.mesh:
        raise RuntimeUnavailable(
            f"{runtime} runs on one device, and the program has a mesh; use the runtime xla"
        )


class VendorRuntime(Protocol):
    """The plug-in protocol. The function that `compile` gives takes all the entry's arguments, in order."""

    def compile(
        self, folder: Path, options: dict[str, str], /
    ) -> Callable[[list[np.ndarray]], Sequence[np.ndarray]]: ...
