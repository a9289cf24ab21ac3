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
from typing import IO, TypeAlias

from exporter.errors import RuntimeUnavailable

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

    `log_limit` keeps only that many bytes from the end of the log.
    """
    # Files and not pipes: a child that outlives the program would hold a pipe open.
    with (
        tempfile.TemporaryFile() as source,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as log,
    ):
        source.write(stdin)
        source.seek(0)
        process = start(
            words, log, stdin=source, stdout=stdout if separate_stdout else None,
            cwd=cwd, environment=environment, detached=detached,
        )  # fmt: skip
        try:
            status = wait(process, timeout)
        finally:
            stop(process)
        stdout.seek(0)
        return Finished(status, read_log(log, log_limit), stdout.read())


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
    if hasattr(os, "killpg") and os.getpgid(process.pid) == process.pid:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    else:
        _kill_with_descendants(process)
    process.wait()


def _kill_with_descendants(process: Process) -> None:
    import psutil  # Slow to import, and a program that ends by itself does not need it.

    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def read_log(log: IO[bytes], limit: int | None = None) -> str:
    """The log's text, or that of its last `limit` bytes. A running program must log in append mode."""
    size = log.seek(0, os.SEEK_END)
    log.seek(0 if limit is None else max(0, size - limit))
    return log.read().decode(errors="replace")
