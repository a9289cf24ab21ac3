"""Replays a corpus as a suite, with every runtime and report. The options are `corpus` and `only`."""

from __future__ import annotations

import dataclasses
import glob
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from conformance.harness.causes import Cause, find_cause
from conformance.harness.features import features_of
from conformance.harness.work import Context
from conformance.jobs import Item, Job, JobError
from conformance.results import Reproducer, Result, Verdict
from exporter._support.stored import convert
from exporter.artifact.contents import Artifact
from exporter.artifact.folder import read
from exporter.artifact.npz import typed
from exporter.debugging.reduction import Trial, error_text
from exporter.errors import ArtifactError, ExportError, RuntimeUnavailable, UsageError
from exporter.runtimes import BUILT_IN
from exporter.runtimes.base import Runtime

from .replayer import INDEX_FILE, CannotReplay, Failed, FrozenCase, IndexedCase, read_index


def plan(job: Job) -> Iterator[Item]:
    corpus = Path(job.options["corpus"])
    try:
        cases = read_index(corpus, job.options.get("only", []))["cases"]
    except CannotReplay as error:
        raise UsageError(str(error)) from None
    for case in cases:
        convert(case, IndexedCase, f"{corpus / INDEX_FILE}, case {case['name']}")
        folder = corpus / case["folder"]
        files = tuple(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file())
        yield Item(case["folder"], case, str(folder), files)


def run(item: Item, context: Context) -> Iterator[Result]:
    job, name = context.job, item.data["name"]
    fields = {field: item.data[field] for field in ("operators", "dtype", "mode", "facts")}
    context.begin(name, **fields)
    try:
        case = FrozenCase(Path(item.folder), item.data["calls"], job.runtime_precision)
        artifact = read(case.artifact)
        verdict, detail, group = _replay(case, artifact, context.runtime, context.runtime_options)
    except (CannotReplay, ArtifactError) as error:
        raise JobError(f"the corpus cannot be replayed: {error}") from None
    result = context.result(name, verdict, detail=detail, group=group, **fields)
    if not verdict.is_failure:
        yield dataclasses.replace(result, ran=features_of(artifact) if verdict is Verdict.PASS else {})
        return
    command = ("mlir-conformance", "replay", job.options["corpus"], "--only", glob.escape(name))
    result = dataclasses.replace(
        result, reproducer=Reproducer(command=(*command, *job.runtime_arguments[2:]))
    )
    inputs, expected = case.calls[case.deciding_call]  # The second runtime's replay decides anew.
    cause = find_cause(artifact, verdict, lambda other: _replay(case, artifact, other, {})[0], context)
    if not cause.trial:
        cause = Cause(Trial(artifact, _typed(case, inputs), expected))
    yield cause.explain(result, context)


def _typed(case: FrozenCase, arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [typed(*pair) for pair in zip(arrays, case.input_dtypes, strict=True)]


def _replay(
    case: FrozenCase, artifact: Artifact, runtime: Runtime, options: Mapping[str, str]
) -> tuple[Verdict, str, str]:
    """The verdict, its detail, and the gist of the runtime's error."""
    try:
        executable = runtime.load(artifact, options)
        verdict, detail = case.replay(lambda arrays: executable(_typed(case, arrays)))
    except Failed as error:
        verdict, detail = error.args
    except ArtifactError:
        raise
    except ExportError as error:
        # A built-in runtime may refuse a program that is past its limits.
        if type(error) is RuntimeUnavailable and runtime.name not in BUILT_IN:
            raise JobError(str(error)) from None
        return Verdict.of_error(error), str(error), error_text(error)
    return Verdict(verdict), detail, ""
