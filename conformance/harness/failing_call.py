"""The cause of a failed case, and the call that fails as the entry function sees it."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from conformance.results import Verdict
from exporter.artifact.manifest import Role, TensorSpec
from exporter.artifact.padding import check_and_pad
from exporter.artifact.storage import to_stored
from exporter.checking.baseline import Baseline
from exporter.checking.calls import Key, initial_seed
from exporter.checking.compare import Expectation
from exporter.checking.training_calls import TrainingCalls
from exporter.debugging.reduction import Trial
from exporter.errors import ExportError, UsageError
from exporter.execution.program import Program
from exporter.frontend.tensors import to_array
from exporter.runtimes.base import Runtime

from . import oracle
from .causes import Cause, find_cause
from .invalid_calls import BadRefusal
from .work import Context


def cause_of(case: oracle.Case, outcome: oracle.Outcome, context: Context) -> Cause:
    """What cannot be reduced is kept whole, with eager's results. A failed export leaves no module."""
    if (program := outcome.program) is None:
        return Cause()

    def judge_on(runtime: Runtime) -> Verdict:
        assert outcome.stages
        return oracle.judge_on(case, outcome.stages.options, runtime, {"threads": "1"}).verdict

    cause = find_cause(program.artifact, outcome.verdict, judge_on, context)
    if cause.trial:
        return cause
    context.restart_clock()
    return Cause(failing_call(case, outcome, context) or Trial(program.artifact, (), ()))


def failing_call(case: oracle.Case, outcome: oracle.Outcome, context: Context) -> Trial | None:
    """The entry's arguments and results in the call that is wrong, or else in the call that raises."""
    program = outcome.program
    # The values of the valid calls say nothing about an invalid one.
    if not program or isinstance(outcome.error, BadRefusal) or not (baseline := _baseline(case, program)):
        return None
    manifest = program.manifest
    wrong_call = min(row.call for row in outcome.report.failures) if outcome.report else None
    call, weights, actual = 0, dict(program.artifact.weights), []
    with contextlib.suppress(ExportError):
        compiled = program.compile(context.runtime, context.runtime_options)
        for call in range(len(baseline.calls.inputs)):
            weights |= {name: np.array(array) for name, array in compiled.state.arrays().items()}
            results = compiled.run_named(baseline.calls.program_inputs(call))
            if call == wrong_call:
                actual = [to_array(results[spec.name]) for spec in manifest.outputs]
                break
    given = {name: to_array(tensor) for name, tensor in baseline.calls.program_inputs(call).items()}
    trial = None
    with contextlib.suppress(UsageError):  # The entry cannot take or give such values.
        arguments = weights | check_and_pad(manifest.signature, given)[0]
        trial = Trial(program.artifact, [arguments[spec.name] for spec in manifest.inputs], ())
        trial.actual = list(map(to_stored, manifest.outputs, actual))
        with contextlib.suppress(KeyError):  # Eager has no name for a size, or for a tensor in a closure.
            trial.expected = [_expected(spec, baseline, call) for spec in manifest.outputs]
    return trial


def _expected(spec: TensorSpec, baseline: Baseline, call: int) -> Expectation:
    if spec.role is Role.CHECK:
        return Expectation(np.zeros(spec.static_shape, spec.numpy_dtype))
    evidence = baseline.evidence[Key(call, spec.role, spec.of or spec.name)]
    values = evidence.eager
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    return dataclasses.replace(evidence.expectation(), values=to_stored(spec, values))


def _baseline(case: oracle.Case, program: Program) -> Baseline | None:
    """For a training step, eager's results when it trains freely on the same batches."""
    if not isinstance(case, oracle.TrainingCase):
        return case.baseline
    count = len(case.args)
    batches = [
        case.training.batch(args[:count], None, args[count] if len(args) > count else case.labels)
        for args in (case.args, *(case.other_inputs or [case.args]))
    ]
    with contextlib.suppress(ExportError):
        return Baseline(TrainingCalls(case.training, program.manifest, batches, None, initial_seed(program)))
    return None
