"""Runs built-in architectures and model files. The one option, `models`, lists names, files and folders."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import importlib.util
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.harness import oracle
from conformance.harness.entry_cases import EntriesCase, GeneratorCase, cause_in_entries
from conformance.harness.failing_call import cause_of
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Reproducer, Result, Verdict
from exporter.errors import ExportError, UsageError
from exporter.frontend.capture.entries import examples_of
from exporter.frontend.modelfile import load_model_file

from . import sweeps
from .architectures import ARCHITECTURES
from .build import build

_DTYPES = ("float32", "float64", "float16", "bfloat16")
# Tells a model file from the modules beside it that it imports.
_GIVES_INPUTS = re.compile(rb"\b(example_inputs|get_inputs|example_entries)\b")
_SOURCE = """\
from conformance.suites.models.build import build

model, example_inputs = build({name!r}, {dtype!r}, seed={seed})
"""
_SWEPT_SOURCE = """\
from conformance.suites.models.sweeps import build

model, example_inputs, other_inputs = build({name!r}, {dtype!r}, seed={seed})
"""
_GENERATE = "generate"  # The one mode of the causal sweep.
_UNBUILT = "the recipe cannot build it"


def plan(job: Job) -> Iterator[Item]:
    modes = [
        mode
        for mode in oracle.MODES
        if mode in (job.modes or (("forward",) if job.quantize else oracle.MODES))
    ]
    dtypes = [dtype for dtype in job.dtypes or _DTYPES[:1] if dtype in _DTYPES]
    names = job.options.get("models") or [
        key for key, architecture in ARCHITECTURES.items() if architecture.package != "torchvision"
    ]
    found = dict.fromkeys(each for name in names for each in _resolve(name))
    for kind, name in found:
        folder, files = _files_of(name) if kind == "file" else ("", ())
        for dtype in [""] if kind == "file" else dtypes:
            for mode in [_GENERATE] if kind == "sweep" and name.startswith("causal/") else modes:
                data = {"kind": kind, "name": name, "dtype": dtype, "mode": mode}
                yield Item(" ".join(filter(None, [name, dtype, mode])), data, folder, files)


def _resolve(name: str) -> list[tuple[str, str]]:
    path, library = Path(name), name.partition("/")[0]
    if library in sweeps.LIBRARIES and not path.exists():
        _require(sweeps.LIBRARIES[library], name)
        if not (swept := fnmatch.filter(sweeps.names(library), name if "/" in name else "*")):
            raise UsageError(f"{library} has no architecture {name.partition('/')[2]!r}")
        return [("sweep", key) for key in swept]
    built_in = [
        key
        for key, architecture in ARCHITECTURES.items()
        if fnmatch.fnmatch(key, name) or architecture.family == name
    ]
    if built_in:
        for package in sorted({ARCHITECTURES[key].package for key in built_in}):
            _require(package, name)
        return [("architecture", key) for key in built_in]
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_model_file(file, path)]
        if not files:
            raise UsageError(f"{name} holds no model file: none defines example_inputs or get_inputs")
        return [("file", str(file)) for file in files]
    if path.is_file() or Path(name.rpartition(":")[0]).is_file():
        return [("file", name)]
    raise UsageError(f"{name} is neither a file, a folder nor a built-in model (see --list)")


def _require(package: str, name: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"the built-in models of {name!r} need {package}: pip install {package}")


def _files_of(spec: str) -> tuple[str, tuple[str, ...]]:
    """The model file, with the modules and packages beside it that it may import."""
    path = Path(spec if Path(spec).is_file() else spec.rpartition(":")[0]).absolute()
    packages = [marker.parent for marker in path.parent.glob("*/__init__.py")]
    files = {
        path,
        *path.parent.glob("*.py"),
        *(file for package in packages for file in package.rglob("*.py")),
    }
    return str(path.parent), tuple(sorted(file.relative_to(path.parent).as_posix() for file in files))


def _is_model_file(file: Path, folder: Path) -> bool:
    if not file.is_file() or any(part.startswith(".") for part in file.relative_to(folder).parts):
        return False
    return file.suffix == ".pt2" or (file.suffix == ".py" and bool(_GIVES_INPUTS.search(file.read_bytes())))


def run(item: Item, context: Context) -> Iterator[Result]:
    job, started = context.job, time.perf_counter()
    kind, name, dtype, mode = (item.data[key] for key in ("kind", "name", "dtype", "mode"))
    context.begin(name, dtype=dtype, mode=mode)
    with contextlib.ExitStack() as stack:
        if kind == "file":
            case = _case_of_file(str(Path(item.folder) / Path(name).name), mode, job.seed, stack)
        else:
            case = _built_case(kind, name, dtype, mode, job.seed)
        outcome = oracle.judge(case, context) if isinstance(case, oracle.Case) else case
        # The user asked for this model, so a run in which it does not even work in eager must not end well.
        is_broken = outcome.verdict is Verdict.SKIPPED and mode == "forward" and kind != "sweep"
        verdict = Verdict.INTERNAL_ERROR if is_broken else outcome.verdict
        fields: dict[str, Any] = {"detail": outcome.detail, "group": outcome.cause, "ran": outcome.ran}
        fields["reproducer"] = _reproducer(kind, name, dtype, mode, job) if verdict.is_failure else None
        result = context.result(name, verdict, dtype=dtype, mode=mode, **fields)
        if verdict.is_failure and isinstance(case, EntriesCase):
            result = cause_in_entries(case, outcome, context).explain(result, context)
        elif verdict.is_failure and isinstance(case, oracle.Case):
            result = cause_of(case, outcome, context).explain(result, context)
    yield dataclasses.replace(result, seconds=time.perf_counter() - started)


def _reproducer(kind: str, name: str, dtype: str, mode: str, job: Job) -> Reproducer:
    own = {"gradients": ["--gradients"], _GENERATE: ["--generate", *GeneratorCase.FLAGS]}
    flags = (*own.get(mode, ()), *job.export_arguments)
    if kind == "file":
        return Reproducer(command=("export-mlir", str(Path(name).absolute()), *flags))
    source = (_SWEPT_SOURCE if kind == "sweep" else _SOURCE).format(name=name, dtype=dtype, seed=job.seed)
    return Reproducer(source, ("export-mlir", "{folder}/model.py", *flags))


def _built_case(kind: str, name: str, dtype: str, mode: str, seed: int) -> oracle.Case | oracle.Outcome:
    """The outcome, if there is no model to judge."""
    try:
        model, inputs, others = (
            sweeps.build(name, dtype, seed) if kind == "sweep" else (*build(name, dtype, seed), [])
        )
    except sweeps.CannotBuild as error:
        return oracle.Outcome(Verdict.SKIPPED, f"{_UNBUILT}: {error}", _UNBUILT)
    if mode == _GENERATE:
        return GeneratorCase(model, (), inputs, seed=seed)
    return oracle.Case(model, (), inputs, mode, None, others, seed, nan_is_evidence=False)


def _case_of_file(
    spec: str, mode: str, seed: int, stack: contextlib.ExitStack
) -> oracle.Case | oracle.Outcome:
    """The file's imports stay active until the stack closes."""
    if spec.endswith(".pt2") and mode == "gradients":
        return oracle.Outcome(Verdict.SKIPPED, "a .pt2 file has lost its custom backwards and tied weights")
    try:
        file = load_model_file(spec, seed=seed)
    except ExportError as error:
        return oracle.Outcome(Verdict.INTERNAL_ERROR, str(error), f"{Path(spec).name} does not load")
    stack.enter_context(file.active())
    if file.entries is not None:
        if mode != "forward":
            return oracle.Outcome(Verdict.SKIPPED, "entries have no gradients")
        examples = examples_of(file.model, file.entries, file.dynamic_shapes)
        series = file.entry_calls or [*file.entries.items()] * 2
        return EntriesCase(file.model, (), seed=seed, examples=examples, series=[*series, *file.other_inputs])
    given = (file.args, file.kwargs, mode, file.dynamic_shapes, file.other_inputs, seed)
    return oracle.Case(file.model, *given, nan_is_evidence=False, calibration=file.calibration_inputs)
