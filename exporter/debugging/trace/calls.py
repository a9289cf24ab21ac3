"""From a check's report to the trace of the call that failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from exporter.artifact.manifest import Role
from exporter.checking.baseline import calls_of
from exporter.checking.calls import Calls, Tensors
from exporter.checking.compare import WRONG
from exporter.checking.report import Report
from exporter.checking.training import batches_of
from exporter.compiler.stages import Stages
from exporter.execution.program import Program
from exporter.frontend.signatures import Model
from exporter.runtimes.base import Runtime

from .findings import Divergence, Trace
from .nodes import origin_of
from .probe import Probe
from .search import trace


def failing_call(
    stages: Stages,
    report: Report,
    model: Model,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    labels: object,
    other_inputs: Iterable[object],
    seed: int,
    runtime: Runtime,
    options: Mapping[str, str],
) -> tuple[Tensors, Tensors]:
    """The inputs of the first call that did not pass, or else of the first, and the state before it."""
    program = Program.of(stages)
    index = min((row.call for row in report.failures), default=0)
    if program.manifest.kind == "train_step":
        first = ((*args, labels) if "labels" in program.manifest.arguments else args, kwargs)
        calls = Calls(model, program.manifest, batches_of(program.manifest, first, other_inputs, index + 1))
    else:
        calls = calls_of(program, model, args, kwargs, other_inputs, seed)
        if program.manifest.kind == "gradients":
            calls.run_eager(lambda _: None)  # Draws the check's cotangents.
    updated = [spec.of or "" for spec in program.manifest.outputs if spec.role == Role.UPDATE]
    if not (index and updated):
        return calls.program_inputs(index), {}
    compiled = program.compile(runtime, options)
    for earlier in range(index):
        compiled.run_named(calls.program_inputs(earlier))
    return calls.program_inputs(index), {
        name: compiled.state[name] for name in updated if name in compiled.state
    }


def trace_call(probe: Probe, report: Report, check_graph: Callable[[], Report]) -> Trace:
    """`check_graph` checks the traced graph itself against the model."""
    slots = {(slot.role, slot.of or slot.name): slot.node for slot in probe.captured.outputs}
    wrong = [row for row in report.failures if row.verdict == WRONG]
    suspects = [slots[row.role, row.name] for row in wrong if (row.role, row.name) in slots]
    found = trace(probe, suspects)
    if found.divergence and found.divergence.cause == "hidden" and not found.divergence.reproducer:
        graph_report = check_graph()
        if graph_report.verdict == WRONG:
            found.divergence = Divergence(origin_of(suspects[0]), "capture", graph_report.failures[0].detail)
    return found
