"""Shows an error to the user: its message, and their own frames but not ours."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import sysconfig
import traceback
from typing import Any

import click

from exporter._support.disk import full_disk_behind
from exporter._support.package import PACKAGE_FOLDER
from exporter._support.termination import Terminated
from exporter.errors import ExportError, ModelError, RuntimeFailure, RuntimeUnavailable

from .terminal import Terminal

INTERNAL_ERROR, INTERRUPTED, BROKEN_PIPE = 70, 130, 141


def report_failure(terminal: Terminal, error: BaseException) -> int:
    if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has seen enough.
        return BROKEN_PIPE
    description = show_error(terminal, error)
    with contextlib.suppress(OSError):  # Standard output may be the very file that cannot be written.
        terminal.result({"exit_code": description["exit_code"], "error": description})
    return description["exit_code"]


def show_error(terminal: Terminal, error: BaseException, label: str = "error") -> dict[str, Any]:
    """Print the error on standard error. The result describes it for --json."""
    hint = frames = ""
    original, error = error, full_disk_behind(error) or error
    if isinstance(error, ExportError):
        code, message = error.exit_code, str(error)
        if isinstance(error, (ModelError, RuntimeFailure, RuntimeUnavailable)) and error.__cause__:
            frames = users_traceback(error.__cause__, libraries=isinstance(error, ModelError))
    elif isinstance(error, click.ClickException):
        code, message = 2, error.format_message()
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'export-mlir'} --help`."
    elif isinstance(error, Terminated):
        code, message = error.exit_code, str(error)
    elif isinstance(error, KeyboardInterrupt):
        code, message = INTERRUPTED, "interrupted"
    elif isinstance(error, MemoryError):
        code, message = 1, f"out of memory. {error}".strip()
    else:
        code, message = INTERNAL_ERROR, f"{type(error).__name__}: {error}"
        hint = (
            "This is a fault in export-mlir, not in your model. Please report it with the output of --debug."
        )
    if terminal.debug:
        frames = "".join(traceback.format_exception(original))
    with contextlib.suppress(OSError):  # The terminal is gone after SIGHUP, and a log's disk may be full.
        if frames:
            terminal.warn(frames.rstrip(), style="")
        terminal.warn(f"{label}: {message}", style="red")
        if hint:
            terminal.warn(hint, style="")
    refusals = [dataclasses.asdict(refusal) for refusal in getattr(error, "refusals", ())]
    return {"type": type(error).__name__, "message": message, "exit_code": code, "refusals": refusals}


def users_traceback(error: BaseException, *, libraries: bool = True) -> str:
    """The frames outside this package, PyTorch and Python itself, or nothing if there are none.

    Without `libraries`, those of all installed packages are left out too.
    """
    hidden = [PACKAGE_FOLDER, "<frozen", "<eval_with_key"]
    if torch := sys.modules.get("torch"):
        hidden += [os.path.join(folder, "") for folder in torch.__path__]
    standard = os.path.join(sysconfig.get_path("stdlib"), "")

    def is_shown(file: str) -> bool:
        if file.startswith(tuple(hidden)):
            return False
        return (
            libraries if "site-packages" in file or "dist-packages" in file else not file.startswith(standard)
        )

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_shown(frame.filename)]
    lines = traceback.StackSummary.from_list(frames).format()
    if isinstance(error, SyntaxError):
        lines += traceback.format_exception_only(error)[:-1]
    return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""
