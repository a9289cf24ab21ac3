"""Runs a toolchain's program within a time limit. A failure is a short error that names the full log."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from exporter._support import processes
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeTimeout
from exporter.runtimes.options import TIMEOUT

from .cache import cache_folder

_KEPT_LOGS, _SHOWN_LINES, _SHOWN_WIDTH = 200, 3, 300
_TELLING = re.compile(r"error|assert|fatal|unreachable|abort|fail|not (support|implement)|what\(\)", re.I)
_NOISE = re.compile(r"^\s*(#\d+ |\d+[. ]\s)|PLEASE submit|Stack dump")
# Colours, and progress bars with the backspaces that erase them.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|\[?[# \x08]*\] +\d+%|[ \x08]*\x08")


def run_program(
    words: Sequence[str | Path],
    *,
    timeout: float = TIMEOUT.default,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
    name: str | None = None,
) -> str:
    """Run to a successful end, and return all that the program printed."""
    command = [str(word) for word in words]
    finished = processes.run(command, timeout=timeout, cwd=cwd, environment=environment)
    if finished.status != 0:
        raise failure(name or Path(command[0]).name, command, finished.status, finished.log, timeout)
    return finished.log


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
