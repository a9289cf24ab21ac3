"""The check of a training step.

The program runs freely, and eager repeats each of its steps from the state that the program had before it.
Two free runs drift apart by rounding alone, so the comparison with a free eager run has far wider limits.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from exporter._support.progress import announce
from exporter.artifact import trees
from exporter.artifact.manifest import Manifest
from exporter.artifact.seed import SEED_NAME
from exporter.errors import UsageError
from exporter.execution.program import Program
from exporter.frontend.capture.draws import next_seed
from exporter.frontend.structure import split_call
from exporter.runtimes import RuntimeSpec

from .baseline import Baseline, Running
from .calls import initial_seed
from .compare import PASS, WRONG
from .free_run import FreeRun
from .report import Report, Row
from .training_calls import Batch, Training, TrainingCalls


def check_training(
    program: Program,
    training: Training,
    first: Batch,
    others: Iterable[object],
    steps: int | None,
    runtime: RuntimeSpec,
    options: Mapping[str, str] | None,
    lazy: bool = False,
    nan_is_evidence: bool = False,
    on_step: Callable[[Baseline], None] = lambda baseline: None,
) -> Report:
    batches = batches_of(program.manifest, first, others, steps)
    compiled = program.compile(runtime, options)
    running: Any = Running(compiled)
    key = initial_seed(program)
    free = FreeRun(TrainingCalls(training, program.manifest, batches, None, key))
    rows: list[Row] = []
    notes: list[str] = []
    losses = []
    for index, batch in enumerate(batches):
        announce(f"checking step {index + 1} of {len(batches)}")
        start = (
            {name: tensor for name, tensor in compiled.state.items() if name != SEED_NAME} if index else None
        )
        baseline = Baseline(TrainingCalls(training, program.manifest, [batch], start, key))
        report = baseline.check(running, lazy=lazy, nan_is_evidence=nan_is_evidence)
        on_step(baseline)
        del baseline  # A baseline holds several copies of the whole state.
        rows += [dataclasses.replace(row, call=index) for row in report.rows]
        notes += [f"step {index + 1}: {note}" for note in report.notes]
        losses.append((float(running.results[program.manifest.outputs[0].name]), free.losses[index]))
        key = None if key is None else next_seed(key)
        if report.verdict == WRONG:
            break
    if len(batches) > 1 and all(row.verdict == PASS for row in rows):
        rows += free.judge([ours for ours, _ in losses], compiled.state)
    return Report(tuple(rows), (*notes, *compiled.notes), tuple(losses))


def batches_of(manifest: Manifest, first: Batch, others: Iterable[object], steps: int | None) -> list[Batch]:
    """Steps go through the batches in turn. By default there is one for each, and enough for two updates."""
    distinct = [first, *(_batch(manifest, first, inputs) for inputs in others)]
    if steps is not None and steps < 1:
        raise UsageError(f"steps must be 1 or more, not {steps}")
    least = 2 * (manifest.training or {}).get("accumulate", 1)
    return list(itertools.islice(itertools.cycle(distinct), steps or max(least, len(distinct))))


def _batch(manifest: Manifest, first: Batch, inputs: object) -> Batch:
    """Another batch may leave out its labels, and keyword arguments, to keep those of the first."""
    args, kwargs = split_call(inputs)
    named = {**trees.name_arguments(manifest.arguments, *first), **kwargs}
    return (), {**named, **dict(zip(manifest.arguments["positional"], args, strict=False))}
