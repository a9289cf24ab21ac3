"""A failure of a check, in the target's own operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from exporter._support.progress import announce
from exporter.checking.report import Report
from exporter.debugging.reduction import Engines, Trial, find_reference, reduce_failure
from exporter.errors import ExportError
from exporter.execution.program import Program
from exporter.runtimes import get_runtime
from exporter.runtimes.base import Runtime

# Checks the program on a runtime, with that runtime's options.
Check = Callable[[Runtime, Mapping[str, str]], Report]


def reduce_in_module(
    program: Program, check: Check, runtime: Runtime, options: Mapping[str, str]
) -> Trial | None:
    """None unless a second runtime passes the check."""

    def passes_on(other: Runtime) -> bool:
        announce(f"checking on {other.name}")
        try:
            return check(other, {}).passed
        except ExportError:
            return False

    format = program.manifest.target
    if not (found := find_reference(format, runtime.name, passes_on, lambda name: get_runtime(name, format))):
        return None
    announce("cutting the module down")
    return reduce_failure(program.artifact, found[1], Engines(runtime, options, found[0]))
