"""Takes a generated case to the oracle."""

from __future__ import annotations

import dataclasses
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from conformance.generator import Case
from conformance.harness import oracle
from conformance.harness.invalid_calls import BadRefusal
from conformance.harness.work import Context
from conformance.jobs import Job
from conformance.results import Verdict
from exporter.artifact.call_checks import check_call
from exporter.artifact.manifest import Manifest
from exporter.errors import UsageError

# These guard against NaN, infinities and extreme values, which the profile "plain" does not have.
_FOR_SPECIAL_VALUES = (
    "compared-nan", "far-grid-points", "fused-nan-tests", "greater-nan", "hidden-rows", "infinite-pools",
    "infinite-slopes", "lost-nan", "masked-rows", "nan-in-extremes", "nan-in-maximum", "nan-in-recurrences",
    "nan-in-sort", "softplus-tail",
)  # fmt: skip


# A quantised case is calibrated on smaller numbers than it is checked on, so that some of them saturate.
CALIBRATION_SHARE = 0.75
_MESHES = ({"a": 2}, {"a": 3}, {"a": 2, "b": 2}, {"a": 2, "b": 3}, {"a": 2, "b": 1, "c": 2})


def left_out(case: Case) -> tuple[str, ...]:
    return () if case.recipe.form == "exact" else _FOR_SPECIAL_VALUES


def mesh_of(case: Case) -> dict[str, int]:
    return _MESHES[zlib.crc32(case.source.encode()) % len(_MESHES)]


def prepare(case: Case, job: Job | None = None) -> oracle.Case:
    """What is checked is the case's own model file, with the cotangents that `export-mlir` would draw."""
    with warnings.catch_warnings(action="ignore"):
        names = case.load()
    given: dict[str, Any] = {
        name: names[name] for name in ("model", "dynamic_shapes", "other_inputs") if name in names
    }
    given |= {"args": names["example_inputs"], "mode": case.recipe.mode}
    given |= {"without": left_out(case), "synonyms": case.recipe.form == "synonyms"}
    given["calibration"] = [
        tuple(x.detach() * CALIBRATION_SHARE if x.is_floating_point() else x for x in given["args"])
    ]
    given["mesh"] = mesh_of(case) if job and job.options.get("sharded") else None
    if case.training:
        given |= {"loss_fn": names["loss_fn"], "optimizer": names["optimizer"]}
        given |= {"labels": names["example_labels"], "settings": dict(case.training.settings)}
    prepared = (oracle.TrainingCase if case.training else oracle.Case)(**given)
    with warnings.catch_warnings(action="ignore"):
        prepared.add_invalid_inputs(names.get("invalid_inputs", ()))
    return prepared


def judge(case: oracle.Case, context: Context) -> oracle.Outcome:
    return as_refusal(case, oracle.judge(case, context))


def as_refusal(case: oracle.Case, outcome: oracle.Outcome) -> oracle.Outcome:
    """PyTorch's trace of some operators fixes or bounds a dynamic size. That error is a refusal."""
    if not case.dynamic_shapes or not isinstance(outcome.error, UsageError):
        return outcome
    if outcome.program is None:
        return dataclasses.replace(outcome, verdict=Verdict.UNSUPPORTED)
    for inputs in case.other_inputs:
        if reason := _why_refused(
            outcome.program.manifest, dict(zip(map(str, case.dynamic_shapes), inputs, strict=False))
        ):
            return dataclasses.replace(outcome, verdict=Verdict.UNSUPPORTED, detail=reason)
    return outcome


def _why_refused(manifest: Manifest, inputs: Mapping[str, torch.Tensor]) -> str:
    """Only the inputs' own sizes count: a cotangent that does not fit shows a wrong output size."""
    specs = [spec for spec in manifest.inputs if spec.name in inputs]
    arrays = {spec.name: np.zeros(inputs[spec.name].shape, spec.numpy_dtype) for spec in specs}
    try:
        check_call(manifest.signature, arrays, values=False)
    except UsageError as error:
        return str(error)
    return ""


def same_failure(one: oracle.Outcome, other: oracle.Outcome) -> bool:
    """Messages name shapes and operators, which change as a case shrinks. Where an error arose does not."""
    if one.verdict is Verdict.INTERNAL_ERROR is other.verdict:
        return one.cause.partition(": ")[0] == other.cause.partition(": ")[0]
    if isinstance(one.error, BadRefusal) != isinstance(other.error, BadRefusal):
        return False
    return one.verdict is other.verdict
