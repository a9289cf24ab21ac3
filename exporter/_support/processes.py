"""The one way to start, wait for and stop another program. No shell is involved."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

from exporter.errors import RuntimeUnavailable

from .disk import full_disk_in, require_room
from .interrupts import deferred_interrupts

if TYPE_CHECKING:
    import psutil

Process: TypeAlias = "subprocess.Popen[bytes]"


@dataclass(frozen=True)
class Finished:
    # The exit code, minus the signal that killed the program, or None if it ran out of time.
    status: int | None
    # What the program printed. Its standard output is here too, unless that was asked for separately.
    log: str
    stdout: bytes = b""


def start(
    words: Sequence[str | Path],
    log: IO[bytes],
    *,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    cwd: str | Path | None = None,
    environment: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    detached: bool = False,
) -> Process:
    """Start a program that prints to `log`. A `detached` one leads its own session, and gets no Ctrl-C."""
    try:
        return subprocess.Popen(
            words, stdin=stdin or subprocess.DEVNULL, stdout=stdout or log, stderr=log, cwd=cwd,
            env=environment, pass_fds=pass_fds, start_new_session=detached,
        )  # fmt: skip
    except OSError as error:
        raise RuntimeUnavailable(f"cannot start {words[0]}: {error.strerror}") from None


def run(
    words: Sequence[str | Path],
    *,
    timeout: float | None = None,
    stdin: bytes = b"",
    separate_stdout: bool = False,
    log_limit: int | None = None,
    cwd: str | Path | None = None,
    environment: Mapping[str, str] | None = None,
    detached: bool = False,
) -> Finished:
    """Run a program to its end. On a timeout or an interruption it is stopped, with all that it started.

    `log_limit` keeps only that many bytes from the end of the log. A failure for want of space is DiskFull.
    """
    # Files and not pipes: a child that outlives the program would hold a pipe open.
    with (
        tempfile.TemporaryFile() as source,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as log,
        contextlib.ExitStack() as running,
    ):
        source.write(stdin)
        source.seek(0)
        with deferred_interrupts():
            process = start(
                words, log, stdin=source, stdout=stdout if separate_stdout else None,
                cwd=cwd, environment=environment, detached=detached,
            )  # fmt: skip
            running.callback(stop, process)
        status = wait(process, timeout)
        stop(process)
        stdout.seek(0)
        finished = Finished(status, read_log(log, log_limit), stdout.read())
        if status:
            require_room()
            if full_disk := full_disk_in(
                f"{finished.log}\n{signal.strsignal(-status) if status < 0 else ''}"
            ):
                raise full_disk
        return finished


def wait(process: Process, timeout: float | None) -> int | None:
    """The status as in `Finished`. After a timeout the process is still running."""
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None


def stop(process: Process) -> None:
    """Kill a process, with all that it started, unless it has ended."""
    if process.poll() is not None:
        return
    with deferred_interrupts():
        descendants = _descendants(process.pid)
        _kill_group(process.pid)
        process.kill()
        _kill_all(descendants)
        process.wait()


def stop_children(grace: float = 1.0) -> None:
    """End every process that this one started. A supervisor first has `grace` seconds to clean up."""
    if not (family := _descendants(os.getpid())):
        return
    import psutil

    children = psutil.Process().children()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.terminate()
    for child in psutil.wait_procs(children, grace)[1]:
        _kill_group(child.pid)
    _kill_all(family)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        import psutil  # Slow to import, and a program that ends by itself does not need it.
    except ImportError:  # An installation that only serves artifacts may lack it.
        return []
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _kill_group(pid: int) -> None:
    """Kills the group that the process leads, if any. Orphans stay in it, though they are not descendants."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg") and os.getpgid(pid) == pid:
            os.killpg(pid, signal.SIGKILL)


def _kill_all(family: Sequence[psutil.Process]) -> None:
    for member in family:
        import psutil

        with contextlib.suppress(psutil.Error):
            member.kill()


def read_log(log: IO[bytes], limit: int | None = None) -> str:
    """The log's text, or that of its last `limit` bytes. A running program must log in append mode."""
    size = log.seek(0, os.SEEK_END)
    log.seek(0 if limit is None else max(0, size - limit))
    return log.read().decode(errors="replace")
