"""Runs built-in architectures and model files. The one option, `models`, lists names, files and folders."""

from __future__ import annotations

import fnmatch
import importlib.util
import re
import time
from collections.abc import Iterator
from pathlib import Path

from conformance.harness import oracle
from conformance.harness.work import Context
from conformance.jobs import Item, Job
from conformance.results import Reproducer, Result, Verdict
from exporter.errors import ExportError, UsageError
from exporter.frontend.modelfile import load_model_file

from . import sweeps
from .architectures import ARCHITECTURES
from .build import build

_DTYPES = ("float32", "float64", "float16", "bfloat16")
# Tells a model file from the modules beside it that it imports.
_GIVES_INPUTS = re.compile(rb"\b(example_inputs|get_inputs)\b")
_SOURCE = """\
from conformance.suites.models.build import build

model, example_inputs = build({name!r}, {dtype!r}, seed={seed})
"""
_SWEPT_SOURCE = """\
from conformance.suites.models.sweeps import build

model, example_inputs, other_inputs = build({name!r}, {dtype!r}, seed={seed})
"""
_UNBUILT = "the recipe cannot build it"


def plan(job: Job) -> Iterator[Item]:
    modes = [mode for mode in oracle.MODES if mode in (job.modes or oracle.MODES)]
    dtypes = [dtype for dtype in job.dtypes or _DTYPES[:1] if dtype in _DTYPES]
    names = job.options.get("models") or [
        key for key, architecture in ARCHITECTURES.items() if architecture.package != "torchvision"
    ]
    found = dict.fromkeys(each for name in names for each in _resolve(name))
    for kind, name in found:
        folder, files = _files_of(name) if kind == "file" else ("", ())
        for dtype in [""] if kind == "file" else dtypes:
            for mode in modes:
                data = {"kind": kind, "name": name, "dtype": dtype, "mode": mode}
                yield Item(" ".join(filter(None, [name, dtype, mode])), data, folder, files)


def _resolve(name: str) -> list[tuple[str, str]]:
    path, library = Path(name), name.partition("/")[0]
    if library in sweeps.LIBRARIES and not path.exists():
        _require(library, name)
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
    name, dtype, mode = item.data["name"], item.data["dtype"], item.data["mode"]
    context.begin(name, dtype=dtype, mode=mode)
    flags = (*["--gradients"] * (mode == "gradients"), *job.export_arguments)
    if item.data["kind"] == "architecture":
        model, inputs = build(name, dtype, job.seed)
        outcome = oracle.judge(
            oracle.Case(model, (), inputs, mode, seed=job.seed, nan_is_evidence=False), context
        )
        source = _SOURCE.format(name=name, dtype=dtype, seed=job.seed)
        reproducer = Reproducer(source, ("export-mlir", "{folder}/model.py", *flags))
    elif item.data["kind"] == "sweep":
        outcome = _judge_swept(name, dtype, mode, context)
        source = _SWEPT_SOURCE.format(name=name, dtype=dtype, seed=job.seed)
        reproducer = Reproducer(source, ("export-mlir", "{folder}/model.py", *flags))
    else:
        outcome = _judge_file(str(Path(item.folder) / Path(name).name), mode, context)
        reproducer = Reproducer(command=("export-mlir", str(Path(name).absolute()), *flags))
    # The user asked for this model, so a run in which it does not even work in eager must not end well.
    is_broken = outcome.verdict is Verdict.SKIPPED and mode == "forward" and item.data["kind"] != "sweep"
    verdict = Verdict.INTERNAL_ERROR if is_broken else outcome.verdict
    yield context.result(
        name,
        verdict,
        dtype=dtype,
        mode=mode,
        detail=outcome.detail,
        group=outcome.cause,
        reproducer=reproducer if verdict.is_failure else None,
        seconds=time.perf_counter() - started,
    )


def _judge_swept(name: str, dtype: str, mode: str, context: Context) -> oracle.Outcome:
    try:
        model, inputs, others = sweeps.build(name, dtype, context.job.seed)
    except sweeps.CannotBuild as error:
        return oracle.Outcome(Verdict.SKIPPED, f"{_UNBUILT}: {error}", _UNBUILT)
    case = oracle.Case(model, (), inputs, mode, None, others, context.job.seed, nan_is_evidence=False)
    return oracle.judge(case, context)


def _judge_file(spec: str, mode: str, context: Context) -> oracle.Outcome:
    if spec.endswith(".pt2") and mode == "gradients":
        return oracle.Outcome(Verdict.SKIPPED, "a .pt2 file has lost its custom backwards and tied weights")
    try:
        file = load_model_file(spec, seed=context.job.seed)
    except ExportError as error:
        return oracle.Outcome(Verdict.INTERNAL_ERROR, str(error), f"{Path(spec).name} does not load")
    with file.active():
        case = oracle.Case(
            file.model, file.args, file.kwargs, mode, file.dynamic_shapes, file.other_inputs, context.job.seed
        )
        case.nan_is_evidence = False
        return oracle.judge(case, context)
