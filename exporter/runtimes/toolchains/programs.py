"""Runs a toolchain's program within a time limit. A failure is a short error that names the full log."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout, RuntimeUnavailable, UsageError

from .cache import cache_folder

DEFAULT_TIME_LIMIT = 600.0
_KEPT_LOGS, _SHOWN_LINES, _SHOWN_WIDTH = 200, 3, 300
_TELLING = re.compile(r"error|assert|fatal|unreachable|abort|fail|not (support|implement)|what\(\)", re.I)
_NOISE = re.compile(r"^\s*(#\d+ |\d+[. ]\s)|PLEASE submit|Stack dump")
# Colours, and progress bars with the blanks that rub them out.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|\[?[# \x08]*\] +\d+%|[ \x08]*\x08")


def time_limit(options: Mapping[str, str]) -> float:
    """The runtime option `timeout`, in seconds."""
    value = options.get("timeout", DEFAULT_TIME_LIMIT)
    with contextlib.suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise UsageError(f"the runtime option timeout must be a positive number of seconds, not {value!r}")


def run_program(
    words: Sequence[str | Path],
    *,
    timeout: float = DEFAULT_TIME_LIMIT,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
    name: str | None = None,
) -> str:
    """Run to a successful end, and return all that the program printed."""
    command = [str(word) for word in words]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=cwd, env=environment
            )
        except OSError as error:
            raise RuntimeUnavailable(f"cannot start {command[0]}: {error.strerror}") from None
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            end(process)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if status != 0:
        raise failure(name or Path(command[0]).name, command, status, printed, timeout)
    return printed


def end(process: subprocess.Popen[bytes]) -> None:
    """Stop a process, with all that it started, unless it has ended."""
    if process.poll() is None:
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()


def failure(
    name: str, command: Sequence[str], status: int | None, printed: str, timeout: float
) -> RuntimeFailure:
    """The error for a program that ended with `status`, or that ran out of time if that is None."""
    kind: type[RuntimeFailure]
    if status is None:
        kind, ending = RuntimeTimeout, f"did not finish in {timeout:g} s"
    elif status < 0:
        kind, ending = RuntimeCrash, f"crashed ({signal.strsignal(-status)})"
    else:
        kind, ending = RuntimeFailure, f"failed with exit code {status}"
    lines = [f"{name} {ending}", *(f"  {line}" for line in _telling_lines(printed))]
    if log := _keep_log(name, f"$ {shlex.join(command)}\n{printed}"):
        lines.append(f"the full log is {log}")
    return kind("\n".join(lines))


def _telling_lines(printed: str) -> list[str]:
    lines = [line.strip() for line in _DECORATION.sub("", printed).splitlines() if not _NOISE.search(line)]
    lines = list(dict.fromkeys(filter(None, lines)))
    chosen = [line for line in lines if _TELLING.search(line)][:_SHOWN_LINES] or lines[-_SHOWN_LINES:]
    return [line if len(line) <= _SHOWN_WIDTH else f"{line[:_SHOWN_WIDTH]}..." for line in chosen]


def _keep_log(name: str, text: str) -> Path | None:
    prefix = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"\W+", "-", name) + "-"
    for folder, is_ours in ((cache_folder() / "logs", True), (Path(tempfile.gettempdir()), False)):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for old in sorted(folder.glob("*.log"))[:-_KEPT_LOGS] if is_ours else ():
                old.unlink(missing_ok=True)
            descriptor, path = tempfile.mkstemp(".log", prefix, folder)
            with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            return Path(path)
    return None
