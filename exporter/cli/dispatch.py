"""Chooses the command, runs it, and turns every way that it can end into an exit code."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
from collections.abc import Sequence

import click

from exporter._support.disk import drop_unwritable_output
from exporter._support.processes import stop_children
from exporter._support.termination import Terminated, guarantee_termination, raising_on_termination

from .failures import report_failure
from .terminal import Terminal

PROGRAM = "export-mlir"
# Each is a module here that defines `command`. Its function returns the exit code.
COMMANDS = {
    "export": "Export a model and check it (the default).",
    "run": "Run a saved artifact, without the model file.",
    "generate": "Continue a prompt with a saved generator.",
    "inspect": "Show a model's graph, work and memory, and which targets can take it.",
    "trace": "Show every node beside eager PyTorch, and name the first that diverges.",
    "bench": "Time eager PyTorch beside each runtime.",
    "toolchain": "Install or list the toolchains that check the tosa and tpu-top targets.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    terminal = Terminal(json="--json" in words, debug="--debug" in words, owns_process=arguments is None)
    if arguments is None:
        guarantee_termination()
    with raising_on_termination():
        try:
            return _run(terminal, words)
        except click.exceptions.Exit as end:
            return end.exit_code
        except (Exception, KeyboardInterrupt) as error:
            code = report_failure(terminal, error)
            drop_unwritable_output()
            if arguments is None and isinstance(error, Terminated):
                stop_children()  # A vendor's object or the model may have started some.
            return code


def _run(terminal: Terminal, words: list[str]) -> int:
    name, words = _choose(words)
    command = importlib.import_module(f"{__package__}.{name or 'export'}").command
    context = command.make_context(f"{PROGRAM} {name}".strip(), words, obj=terminal)
    with context, terminal.working():
        return command.invoke(context) or 0


def _choose(words: list[str]) -> tuple[str, list[str]]:
    """The command's name, empty for the default, and its arguments."""
    leading = next((index for index, word in enumerate(words) if word not in ("--json", "--debug")), 0)
    first = words[leading] if words else ""
    if first in COMMANDS:
        return first, words[:leading] + words[leading + 1 :]
    if first == "help" and not os.path.exists(first):
        return _choose([*words[leading + 1 :], "--help"])
    is_bare_word = first.isalpha() and not os.path.exists(first) and not os.path.exists(f"{first}.py")
    if is_bare_word and (close := difflib.get_close_matches(first, COMMANDS, 1)):
        raise click.UsageError(f"{first!r} is neither a command nor a file; did you mean {close[0]!r}?")
    return "", words
