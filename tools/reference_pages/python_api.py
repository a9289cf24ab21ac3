"""The reference page of the Python API and its errors."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import exporter
from conformance import strategies
from exporter.backend.placements import Placement
from exporter.checking.report import Row
from exporter.compiler.options import ExportOptions
from exporter.errors import Refusal
from exporter.execution.state import State
from exporter.targets import base

from .definitions import Docstring, describe
from .markdown import code, document, table


def page() -> str:
    return document("Python API", _blocks())


def _blocks() -> Iterator[str]:
    public = {f"exporter.{name}": getattr(exporter, name) for name in exporter.__all__}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    errors = {name: value for name, value in classes.items() if issubclass(value, exporter.ExportError)}

    yield "[The tour](../getting-started/tour.md#from-python) shows the main calls together."
    yield "## Functions"
    for name, value in public.items():
        if name not in classes:
            yield from describe(value, name)

    yield "## Export options"
    yield (
        "Every export function takes the fields of `ExportOptions` as keywords (`**options` above). "
        "The manifest records them under `options`."
    )
    yield from describe(ExportOptions, "ExportOptions", fields_only=True)

    yield "## Classes"
    for name, value in classes.items():
        if name not in errors:
            yield from describe(value, name)
            parents = [other for other, parent in classes.items() if parent in value.__bases__]
            yield from (f"{code(name)} also has the members of {code(parent)}." for parent in parents)

    yield "## Values that these return"
    for record in (State, Row, Placement, Refusal):
        yield from describe(record, record.__name__)

    yield "## Errors"
    yield (
        "An error's `exit_code` is the [exit code](command-line.md#exit-codes) of `export-mlir`. "
        "`UnsupportedError.refusals` holds a [`Refusal`](#refusal) for each use of an unsupported operator."
    )
    rows = [
        [
            code(name),
            ", ".join(code(parent.__name__) for parent in error.__bases__),
            str(error.exit_code),
            Docstring.parse(error.__doc__).paragraphs[0],
        ]
        for name, error in errors.items()
    ]
    yield table(["error", "subclass of", "exit code", "meaning"], rows)

    yield "## Writing a target"
    yield "[Custom targets](../how-to/custom-targets.md) is the guide to these classes."
    for value in (base.Target, base.Entry, base.Pass):
        yield from describe(value, f"exporter.targets.base.{value.__name__}")
    yield from describe(base.Limits, "exporter.targets.base.Limits", fields_only=True)

    yield "## Hypothesis strategies"
    yield "[Fuzzing](../how-to/fuzzing.md#in-your-own-tests) has an example."
    for name in strategies.__all__:
        yield from describe(getattr(strategies, name), f"conformance.strategies.{name}")
