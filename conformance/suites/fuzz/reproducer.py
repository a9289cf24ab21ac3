"""What goes into a failure's folder."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from conformance.generator import Case
from conformance.harness import oracle
from conformance.harness.invalid_calls import BadRefusal
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.results import Reproducer
from conformance.suites.case_files import artifact_files, positional_npz
from exporter.artifact.manifest import Role
from exporter.artifact.padding import check_and_pad
from exporter.artifact.storage import to_stored
from exporter.checking.baseline import Baseline
from exporter.checking.calls import Key, initial_seed
from exporter.checking.training_calls import TrainingCalls
from exporter.errors import ExportError, UsageError
from exporter.execution.program import Program
from exporter.frontend.tensors import to_array

from .replay import RECIPE_FILE, recipe_text

_MODE_FLAGS = {"forward": [], "gradients": ["--gradients"], "train": ["--train"]}


def model_and_command(case: Case, job: Job) -> Reproducer:
    if case.has_invalid_calls:  # `export-mlir` makes only valid calls.
        command = ["mlir-conformance", "fuzz", "--recipe", f"{{folder}}/{RECIPE_FILE}", "--no-shrink"]
        command += ["--out", "{folder}/again", *job.runtime_arguments]
    else:
        command = ["export-mlir", "{folder}/model.py", *_MODE_FLAGS[case.recipe.mode], *job.export_arguments]
        for name, limit in case.training.settings if case.training else ():
            command += [f"--{name.replace('_', '-')}", str(limit)]
    for key, value in job.runtime_options.items():
        command += ["--runtime-option", f"{key}={value}"]
    return Reproducer(case.source, tuple(command), {RECIPE_FILE: recipe_text(case.recipe).encode()})


def reproducer(case: Case, prepared: oracle.Case, outcome: oracle.Outcome, context: Context) -> Reproducer:
    bare = model_and_command(case, context.job)
    files = dict(bare.files)
    if program := outcome.program:
        files |= artifact_files(program.artifact)
        # The values of the valid calls say nothing about an invalid one.
        if not isinstance(outcome.error, BadRefusal) and (baseline := _baseline(prepared, program)):
            wrong = min(row.call for row in outcome.report.failures) if outcome.report else None
            files |= _values(program, baseline, wrong, context)
    if outcome.report:
        files["comparison.txt"] = f"{outcome.report}\n".encode()
    return dataclasses.replace(bare, files=files)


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


def _values(
    program: Program, baseline: Baseline, wrong_call: int | None, context: Context
) -> dict[str, bytes]:
    """The entry's arguments and results in the call that is wrong, or else in the call that raises."""
    manifest = program.manifest
    call, weights, actual = 0, dict(program.artifact.weights), None
    with contextlib.suppress(ExportError):
        compiled = program.compile(context.runtime, context.runtime_options)
        for call in range(len(baseline.calls.inputs)):
            weights |= {name: np.array(array) for name, array in compiled.state.arrays().items()}
            results = compiled.run_named(baseline.calls.program_inputs(call))
            if call == wrong_call:
                actual = [to_array(results[spec.name]) for spec in manifest.outputs]
                break
    given = {name: to_array(tensor) for name, tensor in baseline.calls.program_inputs(call).items()}
    files = {}
    with contextlib.suppress(UsageError):  # The entry cannot take or give such values.
        arguments = weights | check_and_pad(manifest.signature, given)[0]
        files["inputs.npz"] = positional_npz(arguments[spec.name] for spec in manifest.inputs)
        if actual is not None:
            files["actual.npz"] = positional_npz(map(to_stored, manifest.outputs, actual))
        checks = manifest.signature.with_role(Role.CHECK)
        keys = [Key(call, spec.role, spec.of or spec.name) for spec in manifest.outputs if spec not in checks]
        if all(key in baseline.evidence for key in keys):
            expected = [baseline.evidence[key].eager for key in keys]
            expected += [np.zeros(spec.static_shape, spec.numpy_dtype) for spec in checks]
            files["expected.npz"] = positional_npz(map(to_stored, manifest.outputs, expected))
    return files
