"""Shows the entries of a model file to the commands that work on one function at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from exporter.compiler.options import ExportOptions
from exporter.errors import UsageError

from .options import Mode
from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.frontend.modelfile import ModelFile

entry_option = click.option(
    "--entry", metavar="NAME", help="Of several entries, or of a generator's, take only this one."
)


def functions_of(
    file: ModelFile, mode: Mode, options: ExportOptions, chosen: str | None
) -> Iterator[tuple[str, ModelFile]]:
    """Each entry as a model file, in the state that the earlier ones leave. A plain model has no name."""
    from exporter.frontend.capture.entries import capture_entries, updated_weights

    if not mode.has_entries(file):
        if chosen is not None:
            raise UsageError(f"--entry needs --generate, or `example_entries` in {file.path.name}")
        yield "", file
        return
    examples, _ = mode.entries(file)
    if chosen not in (None, *examples):
        raise UsageError(f"there is no entry {chosen!r}; the entries are {', '.join(examples)}")
    state = frozenset(updated_weights(capture_entries(examples, options.assume_example_path)))
    for name, each in examples.items():
        if chosen in (None, name):
            call = {"args": each.args, "kwargs": each.kwargs, "dynamic_shapes": each.dynamic_shapes}
            yield (
                name,
                dataclasses.replace(file, model=each.method, other_inputs=[], shared_state=state, **call),
            )
        if name == chosen:
            return
        each.run()


def for_each_function(
    terminal: Terminal,
    functions: Iterator[tuple[str, ModelFile]],
    show: Callable[[str, ModelFile], dict[str, Any]],
) -> int:
    """Prints what `show` gives for a plain model, or for each entry under its name. Gives the exit code."""
    results: dict[str, dict[str, Any]] = {}
    for name, file in functions:
        if name:
            terminal.say(f"{chr(10) * bool(results)}entry {name}", "bold")
        results[name] = show(name, file)
    codes = [result["exit_code"] for result in results.values()]
    code = min(filter(None, codes), default=0)
    terminal.result(results.get("") or {"entries": results, "exit_code": code})
    return code
