"""Replays a corpus as a suite, with every runtime and report. The options are `corpus` and `only`."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from conformance.harness.work import Context
from conformance.jobs import Item, Job, JobError
from conformance.results import Reproducer, Result, Verdict
from exporter._support.stored import convert
from exporter.artifact.folder import read
from exporter.artifact.npz import typed
from exporter.errors import ArtifactError, ExportError, RuntimeUnavailable, UsageError
from exporter.runtimes import BUILT_IN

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
        case = FrozenCase(Path(item.folder), item.data["calls"])
        executable = context.runtime.load(read(case.artifact), context.runtime_options)

        def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return executable([typed(*pair) for pair in zip(arrays, case.input_dtypes, strict=True)])

        verdict, detail = case.replay(call)
    except (CannotReplay, ArtifactError) as error:
        raise JobError(f"the corpus is damaged: {error}") from None
    except Failed as error:
        verdict, detail = error.args
    except ExportError as error:
        # A built-in runtime may decline a program that is past its limits.
        if isinstance(error, RuntimeUnavailable) and context.runtime_name not in BUILT_IN:
            raise JobError(str(error)) from None
        verdict, detail = Verdict.of_error(error), str(error)
    command = ("mlir-conformance", "replay", job.options["corpus"], "--only", glob.escape(name))
    reproducer = Reproducer(command=(*command, *job.runtime_arguments[2:]))
    yield context.result(
        name,
        Verdict(verdict),
        detail=detail,
        reproducer=reproducer if Verdict(verdict).is_failure else None,
        **fields,
    )
