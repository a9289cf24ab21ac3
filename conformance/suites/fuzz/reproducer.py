"""What goes into a failure's folder."""

from __future__ import annotations

import dataclasses

from conformance.generator import Case
from conformance.harness import oracle
from conformance.harness.failing_call import failing_call
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.results import Reproducer
from conformance.suites.case_files import artifact_files
from exporter.artifact.mesh import describe_mesh
from exporter.debugging.reduction import positional_npz

from .judging import CALIBRATION_SHARE, left_out, mesh_of
from .replay import RECIPE_FILE, recipe_text

_MODE_FLAGS = {"forward": [], "gradients": ["--gradients"], "train": ["--train"]}
_CALIBRATION = f"""\
calibration_inputs = [[x * {CALIBRATION_SHARE} if x.is_floating_point() else x for x in example_inputs]]
"""


def model_and_command(case: Case, job: Job) -> Reproducer:
    if case.has_invalid_calls or case.recipe.form == "synonyms":  # `export-mlir` has neither.
        command = ["mlir-conformance", "fuzz", "--recipe", f"{{folder}}/{RECIPE_FILE}", "--no-shrink"]
        command += ["--out", "{folder}/again", *job.runtime_arguments]
        command += ["--sharded"] * bool(job.options.get("sharded"))
    else:
        command = ["export-mlir", "{folder}/model.py", *_MODE_FLAGS[case.recipe.mode], *job.export_arguments]
        command += [word for name in left_out(case) for word in ("--without", name)]
        if job.options.get("sharded"):
            command += ["--mesh", describe_mesh(mesh_of(case)), "--sharding", "random"]
        for name, limit in case.training.settings if case.training else ():
            command += [f"--{name.replace('_', '-')}", str(limit)]
    for key, value in job.runtime_options.items():
        command += ["--runtime-option", f"{key}={value}"]
    source = case.source + _CALIBRATION * bool(job.quantize)
    return Reproducer(source, tuple(command), {RECIPE_FILE: recipe_text(case.recipe).encode()})


def reproducer(case: Case, prepared: oracle.Case, outcome: oracle.Outcome, context: Context) -> Reproducer:
    bare = model_and_command(case, context.job)
    files = dict(bare.files)
    if outcome.program:
        files |= artifact_files(outcome.program.artifact)
    if call := failing_call(prepared, outcome, context):
        arrays = {
            "inputs": call.arguments,
            "actual": call.actual,
            "expected": [each.values for each in call.expected],
        }
        files |= {
            f"{name}.npz": positional_npz(each) for name, each in arrays.items() if each or name == "inputs"
        }
    if outcome.report:
        files["comparison.txt"] = f"{outcome.report}\n".encode()
    return dataclasses.replace(bare, files=files)
