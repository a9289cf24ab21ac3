"""A warm subprocess that may crash, hang or exhaust memory without harm to its owner."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import psutil

from exporter._support import processes
from exporter._support.disk import require_room
from exporter.errors import RuntimeCrash, RuntimeTimeout

from .supervisor import NUMBER, START, STOP

Handler: TypeAlias = Callable[[Any, Callable[[Any], None]], None]

START_TIMEOUT = 600.0
_WATCH_INTERVAL = 0.05
_FAMILY_INTERVAL = 0.5  # Listing a process's descendants reads the whole process table.
_TAIL_LINES, _TAIL_BYTES = 12, 2000
# Unlike multiprocessing, this never runs the owner's main script again.
_BOOT = (
    "import json, sys; path, *arguments = json.loads(sys.argv.pop()); sys.path[:] = path; "
    "from exporter.runtimes.supervisor import supervise; supervise(*arguments)"
)


class Worker:
    """Runs `make_handler()` in a subprocess, and passes it each message. For one thread at a time.

    `send` starts the process if there is none. `receive` raises RuntimeCrash or RuntimeTimeout after ending
    it. `preload` names modules that are safe to import before a fork: they are not imported again on restart.
    """

    def __init__(
        self,
        name: str,
        make_handler: Callable[[], Handler],
        preload: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self._make_handler = make_handler
        self._preload = list(preload)
        self._environment = dict(environment or {})
        self._supervisor: _Supervisor | None = None
        self._connection: Connection | None = None
        self._pid = 0
        self._family: list[psutil.Process] = []
        self._family_listed = -math.inf

    @property
    def running(self) -> bool:
        """Whether a process is waiting for a message."""
        owned = self._supervisor is not None and self._supervisor.owner == os.getpid()
        return owned and self._connection is not None and not self._connection.poll()

    def start(self) -> None:
        self.stop()
        if self._supervisor is None or not self._supervisor.alive:
            self._supervisor = _Supervisor(self._preload, self._environment)
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        try:
            with theirs:
                theirs.setblocking(True)
                self._pid = self._supervisor.ask(START, theirs.fileno())
        except OSError:
            raise self._failure(RuntimeCrash, "could not start") from None
        except BaseException:
            self.close()
            raise
        self._family_listed = -math.inf
        self._send(self._make_handler)
        self.receive(START_TIMEOUT)

    def send(self, message: object) -> None:
        if not self.running:
            self.start()
        self._send(message)

    def _send(self, message: object) -> None:
        assert self._connection and self._supervisor
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._supervisor.log.truncate(0)
        try:
            self._connection.send_bytes(data)
        except OSError:
            raise self._failure(RuntimeCrash) from None
        except BaseException:
            self.close()
            raise

    def receive(self, timeout: float | None = None, memory_limit: int | None = None) -> Any:
        assert self._connection
        started = time.monotonic()
        try:
            while not self._connection.poll(_WATCH_INTERVAL):
                self._watch(time.monotonic() - started, timeout, memory_limit)
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._failure(RuntimeCrash) from None
        except (RuntimeCrash, RuntimeTimeout):
            raise
        except BaseException:
            # The reply that is still to come would be taken for the next message's.
            self.close()
            raise
        return pickle.loads(data)

    def _watch(self, waited: float, timeout: float | None, memory_limit: int | None) -> None:
        if timeout is not None and waited > timeout:
            raise self._failure(RuntimeTimeout, f"gave no answer within {timeout:g} s")
        if memory_limit is not None and self.memory() > memory_limit:
            raise self._failure(RuntimeCrash, f"used more than {memory_limit / 2**20:.0f} MiB of memory")
        # A process that the worker forked can hold the socket open after the worker's death.
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE:
                raise self._failure(RuntimeCrash)

    def memory(self) -> int:
        """The resident bytes of the worker and of all that it started."""
        if time.monotonic() - self._family_listed > _FAMILY_INTERVAL:
            self._family_listed = time.monotonic()
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(self._pid)
                self._family = [worker, *worker.children(recursive=True)]
        total = 0
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def _failure(self, kind: type[Exception], what: str = "") -> Exception:
        assert self._supervisor
        try:
            require_room()  # Before the worker's files are removed.
        finally:
            status = self.stop()
        return kind("\n".join([f"{self.name} {what or _describe_exit(status)}", *self._supervisor.tail()]))

    def stop(self) -> int | None:
        """End the process, ready for a cheap restart. Returns its exit code, or minus its signal."""
        connection, self._connection = self._connection, None
        if connection is None or self._supervisor is None:
            return None
        with connection:
            try:
                return self._supervisor.ask(STOP) if self._supervisor.alive else None
            except OSError:
                self._supervisor.close()
                return None
            except BaseException:
                self._supervisor.close()
                raise

    def interrupt(self) -> None:
        """From any thread: make a `receive` that is under way fail now."""
        if self._supervisor:
            self._supervisor.process.terminate()

    def close(self) -> None:
        """End everything. The worker can still be started again."""
        if self._supervisor:
            self._supervisor.close()
        self.stop()


class _Supervisor:
    def __init__(self, preload: Sequence[str], environment: Mapping[str, str]) -> None:
        self.owner = os.getpid()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        fcntl.fcntl(self.log, fcntl.F_SETFL, os.O_APPEND)
        self._control, theirs = socket.socketpair()
        self._control.settimeout(START_TIMEOUT)
        with theirs:
            theirs.setblocking(True)
            path = [os.path.abspath(entry) for entry in sys.path]
            arguments = json.dumps([path, theirs.fileno(), self.owner, preload])
            self.process = processes.start(
                [sys.executable, "-P", "-u", "-c", _BOOT, arguments],
                self.log,
                environment={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                detached=True,  # Ctrl-C is the owner's to handle.
            )
        self.close = weakref.finalize(self, _shut_down, self.process, self._control, self.owner)
        weakref.finalize(self, self.log.close)

    @property
    def alive(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def ask(self, request: bytes, *descriptors: int) -> int:
        socket.send_fds(self._control, [request], descriptors)
        reply = self._control.recv(NUMBER.size)
        if not reply:
            raise ConnectionResetError
        return int(NUMBER.unpack(reply)[0])

    def tail(self) -> list[str]:
        lines = processes.read_log(self.log, _TAIL_BYTES).splitlines()
        return [f"  {line}" for line in lines if line.strip()][-_TAIL_LINES:]


def _shut_down(process: processes.Process, control: socket.socket, owner: int) -> None:
    control.close()
    if owner == os.getpid():
        process.terminate()  # Not a kill: the supervisor must first clean up after its worker.
        process.wait()


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "died"
    if status >= 0:
        return f"exited with code {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
