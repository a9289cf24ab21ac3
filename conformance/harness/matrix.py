"""The format of a matrix file, and the jobs that it describes."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from conformance._support import units
from conformance.jobs import DEFAULT_MEMORY_LIMIT, DEFAULT_TIMEOUT, GENERATING_SUITES, Job, check_job
from exporter._support.stored import check_keys, convert, read_document
from exporter.errors import UsageError
from exporter.runtimes import BUILT_IN
from exporter.targets import format_of

FORMAT_VERSION = 1
NO_SEED = -1
Quantity = TypeVar("Quantity")

_Names = Annotated[str | list[str], Meta(description="a string or a list of strings")]
_Flag = Annotated[bool, Meta(description="true or false")]
_Natural = Annotated[int, Meta(ge=0)]
_Count = Annotated[_Natural | Literal["all"], Meta(description='a count, or "all"')]
_Table = Annotated[dict[str, Any], Meta(description="a table")]


class _File(msgspec.Struct):
    """The keys that only the top of the file has. Its other keys are the defaults of each _Run."""

    version: int
    time: object = None
    seed: Annotated[_Natural | None, Meta(description="an integer that is not negative")] = None
    expectations: _Names = []
    run: Annotated[list[dict[str, Any]], Meta(description="a list of tables: write each under [[run]]")] = []


class _Run(msgspec.Struct, forbid_unknown_fields=True):
    suites: _Names = []
    targets: _Names = []
    runtimes: _Names = []
    runtime_command: Annotated[str, Meta(description="a string")] | None = None
    runtime_options: _Table = {}
    runtime_precision: Annotated[str, Meta(description="a string")] | None = None
    dtypes: _Names = []
    modes: _Names = []
    seed: Annotated[int, Meta(description="an integer")] = NO_SEED
    timeout: object = None
    memory_limit: object = None
    optional: _Flag = False
    options: _Table = {}  # For a suite that is a module of the user's own.
    # Each is checked against _SUITE_OPTIONS by the runs that use its suite.
    fuzz: _Table = {}
    ops: _Table = {}
    models: _Table = {}
    sequences: _Table = {}


class _FuzzOptions(msgspec.Struct, forbid_unknown_fields=True):
    examples: _Count | None = None
    ops: _Names | None = None
    profiles: _Names | None = None
    max_operators: _Count | None = None
    dynamic: _Flag | None = None
    shrink: _Flag | None = None
    synonyms: _Flag | None = None


class _OpsOptions(msgspec.Struct, forbid_unknown_fields=True):
    samples: _Count | None = None
    ops: _Names | None = None
    first_failure: _Flag | None = None


class _ModelsOptions(msgspec.Struct, forbid_unknown_fields=True):
    models: _Names | None = None


class _SequencesOptions(msgspec.Struct, forbid_unknown_fields=True):
    examples: _Count | None = None
    shrink: _Flag | None = None


_SUITE_OPTIONS: dict[str, type[msgspec.Struct]] = {
    "fuzz": _FuzzOptions,
    "ops": _OpsOptions,
    "sequences": _SequencesOptions,
    "models": _ModelsOptions,
}
_LISTS_OF_NAMES = ("ops", "profiles", "models")


@dataclass(frozen=True)
class Matrix:
    jobs: list[Job]  # Still without expectations, and with NO_SEED where their run sets none.
    budget: float | None
    seed: int | None
    expectations: list[Path]


def read_matrix(path: Path) -> Matrix:
    """Keys at the top are defaults for each [[run]]. Without any [[run]], they describe the only one."""
    document = read_document(path, "TOML", FORMAT_VERSION)
    file_keys = _File.__struct_fields__
    check_keys(document, dict.fromkeys([*file_keys, *_Run.__struct_fields__]), str(path))
    top = convert(document, _File, str(path))
    defaults = {key: value for key, value in document.items() if key not in file_keys}
    jobs: list[Job] = []
    for number, table in enumerate(top.run or [{}], 1):
        place = f"{path}, run {number}" if top.run else str(path)
        for job in _jobs(convert(_with_defaults(table, defaults), _Run, place), place, path.parent):
            if job in jobs:
                raise UsageError(f"{place} repeats {job}")
            jobs.append(job)
    expectations = [path.parent / name for name in _names(top.expectations)]
    return Matrix(jobs, _quantity(top.time, units.seconds, f"{path}, `time`"), top.seed, expectations)


def _with_defaults(run: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **run}
    for key, value in run.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | value
    return merged


def _jobs(run: _Run, place: str, folder: Path) -> Iterator[Job]:
    suites = _names(run.suites)
    if not suites:
        raise UsageError(f"{place}: `suites` must name some of {', '.join(GENERATING_SUITES)}")
    memory_limit = _quantity(run.memory_limit, units.size_in_bytes, f"{place}, `memory_limit`")
    common = Job(
        "",
        runtime_command=run.runtime_command,
        runtime_options={key: str(value) for key, value in run.runtime_options.items()},
        runtime_precision=run.runtime_precision,
        dtypes=_names(run.dtypes),
        modes=_names(run.modes),
        seed=run.seed,
        timeout=_quantity(run.timeout, units.seconds, f"{place}, `timeout`") or DEFAULT_TIMEOUT,
        memory_limit=memory_limit or DEFAULT_MEMORY_LIMIT,
        optional=run.optional,
    )
    for target, runtime in _pairs(run, place):
        for suite in suites:
            package = suite.partition(".")[0] or "_"
            if suite not in GENERATING_SUITES and not importlib.util.find_spec(package):
                raise UsageError(f"{place}: unknown suite {suite!r}; use {', '.join(GENERATING_SUITES)}")
            options = _suite_options(run, suite, place, folder)
            job = dataclasses.replace(common, suite=suite, target=target, runtime=runtime, options=options)
            try:
                check_job(job)
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from None
            yield job


def _suite_options(run: _Run, suite: str, place: str, folder: Path) -> dict[str, Any]:
    """Only the options that the file gives: each suite has its own defaults."""
    if suite not in _SUITE_OPTIONS:
        return dict(run.options)
    table = getattr(run, suite)
    convert(table, _SUITE_OPTIONS[suite], f"{place}, `{suite}`")
    options: dict[str, Any] = {
        key: list(_names(value)) if key in _LISTS_OF_NAMES else None if value == "all" else value
        for key, value in table.items()
    }
    if "models" in options:
        options["models"] = [
            str(folder / name) if (folder / name.partition(":")[0]).exists() else name
            for name in options["models"]
        ]
    return options


def _pairs(run: _Run, place: str) -> list[tuple[str, str | None]]:
    """A built-in runtime goes with those of the targets that it runs; a vendor's goes with all."""
    targets, runtimes = _names(run.targets) or ("stablehlo",), _names(run.runtimes)
    if not runtimes:
        return [(target, None) for target in targets]
    pairs = [
        (target, each)
        for target in targets
        for each in runtimes
        if each not in BUILT_IN or format_of(target) in BUILT_IN[each]
    ]
    for name in (*targets, *runtimes):
        if not any(name in pair for pair in pairs):
            others = "runtimes runs" if name in targets else "targets is run by"
            raise UsageError(f"{place}: none of the {others} {name}")
    return list(pairs)


def _names(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))


def _quantity(value: object, parse: Callable[[object], Quantity], place: str) -> Quantity | None:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None
