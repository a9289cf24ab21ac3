"""A warm process in the toolchain's Python. It holds one module at a time, and starts again after a crash."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from exporter._support import processes
from exporter._support.disk import require_room
from exporter.errors import RuntimeFailure
from exporter.runtimes.toolchains import locate
from exporter.runtimes.toolchains.programs import failure

_EXIT_WAIT_SECONDS = 10


@dataclass(eq=False)
class Model:
    """A file that the guest can run."""

    kind: str  # "interpreter" or "simulator"
    library: str
    file: Path
    timeout: float
    threads: int | None = None


class _Guest:
    def __init__(self, name: str, threads: int | None) -> None:
        tools = locate("tpu")
        self.name, self.threads, self.owner = name, threads, os.getpid()
        self.log = tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self.requests, self.replies = os.fdopen(our_out, "wb", 0), os.fdopen(our_in, "rb")
        script = Path(__file__).with_name("guest.py")
        self.command = [str(word) for word in (tools.python, "-s", script, their_in, their_out)]
        try:
            environment = tools.environment | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
            self.process = processes.start(
                self.command, self.log, environment=environment, pass_fds=(their_in, their_out)
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self.close = weakref.finalize(
            self, _close, self.owner, self.process, self.requests, self.replies, self.log
        )

    def ask(self, lines: bytes, timeout: float) -> Any:
        with contextlib.suppress(BrokenPipeError):
            self.requests.write(lines)
        waiting = select.poll()
        waiting.register(self.replies)
        status = None
        if waiting.poll(min(timeout * 1000, 2**31 - 1)):
            if reply := self.replies.readline():
                return json.loads(reply)
            status = processes.wait(self.process, _EXIT_WAIT_SECONDS)
        require_room()
        raise failure(self.name, self.command, status, processes.read_log(self.log), timeout)


def _close(owner: int, process: processes.Process, *files: IO[bytes]) -> None:
    if os.getpid() == owner:
        processes.stop(process)
    for file in files:
        file.close()


class Host:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._guest: _Guest | None = None
        self._current: Model | None = None

    def open(self, model: Model) -> None:
        with self._lock:
            guest = self._guest
            if guest and (
                guest.owner != os.getpid()
                or guest.threads != model.threads
                or guest.process.poll() is not None
            ):
                self._stop()
            if self._current is not model:
                self._close_model()
                self._guest = self._guest or _Guest(self._name, model.threads)
                self._guest.log.truncate(0)
                request = {"kind": model.kind, "library": model.library, "file": model.file.name}
                line = json.dumps(request | {"folder": str(model.file.parent)})
                self._ask(f"{line}\n", model)
                self._current = model

    def run(
        self,
        model: Model,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[tuple[str, tuple[int, ...]]],
        watched: Sequence[str] = (),
    ) -> tuple[list[np.ndarray], dict[str, float]]:
        """The outputs, and the largest magnitude in each watched tensor."""
        folder = model.file.parent
        call = {
            "inputs": [(name, array.shape) for name, array in inputs.items()],
            "outputs": [name for name, _ in outputs],
            "watched": watched,
        }
        with self._lock:
            self.open(model)
            (folder / "call.json").write_text(json.dumps(call))
            with (folder / "inputs.bin").open("wb") as file:
                for array in inputs.values():
                    np.ascontiguousarray(array, np.float32).tofile(file)
            reply = self._ask("run\n", model)
            if model.kind == "simulator":  # An open simulator keeps a core busy.
                self._close_model()
            counts = [math.prod(shape) for _, shape in outputs]
            if reply["counts"] != counts:
                raise RuntimeFailure(f"{self._name} gave results of {reply['counts']} elements, not {counts}")
            with (folder / "outputs.bin").open("rb") as file:
                results = [
                    np.fromfile(file, np.float32, math.prod(shape)).reshape(shape) for _, shape in outputs
                ]
        return results, reply["sizes"]

    def _ask(self, lines: str, model: Model) -> Any:
        assert self._guest
        try:
            return self._guest.ask(lines.encode(), model.timeout)
        except BaseException:
            self._stop()
            raise

    def _close_model(self) -> None:
        if self._guest and self._current:
            with contextlib.suppress(BrokenPipeError):
                self._guest.requests.write(b"close\n")
        self._current = None

    def _stop(self) -> None:
        if self._guest:
            self._guest.close()
        self._guest = self._current = None
