"""Reading a matrix file into jobs."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance._support import units
from conformance._support.stored import check_keys, read_toml
from conformance.jobs import DEFAULT_MEMORY_LIMIT, DEFAULT_TIMEOUT, GENERATING_SUITES, Job, check_job
from exporter.errors import UsageError
from exporter.runtimes import BUILT_IN
from exporter.targets import format_of

FORMAT_VERSION = 1
NO_SEED = -1
_FILE_KEYS = ("version", "time", "expectations", "run")
_SUITE_KEYS: dict[str, dict[str, type]] = {
    "fuzz": {
        "examples": int,
        "ops": list,
        "profiles": list,
        "max_operators": int,
        "dynamic": bool,
        "shrink": bool,
    },
    "ops": {"samples": int, "ops": list, "first_failure": bool},
    "models": {"models": list},
}
_RUN_KEYS = (
    *("suites", "targets", "runtimes", "runtime_command", "runtime_options", "dtypes", "modes"),
    *("seed", "timeout", "memory_limit", "optional", "options", *GENERATING_SUITES),
)


@dataclass(frozen=True)
class Matrix:
    jobs: list[Job]  # Still without expectations, and with NO_SEED where their run sets none.
    budget: float | None
    seed: int | None
    expectations: list[Path]


def read_matrix(path: Path) -> Matrix:
    """Keys at the top are defaults for each [[run]]. Without any [[run]], they describe the only one."""
    top = _Table(read_toml(path, FORMAT_VERSION), str(path))
    check_keys(top.values, (*_FILE_KEYS, *_RUN_KEYS), top.place)
    jobs: list[Job] = []
    for number, run in enumerate(top.get("run", list, "a list of [[run]] tables") or [{}], 1):
        place = f"{path}, run {number}" if "run" in top.values else str(path)
        if not isinstance(run, dict):
            raise UsageError(f"{place}: write each run under [[run]]")
        check_keys(run, _RUN_KEYS, place)
        for job in _jobs(_Table(_with_defaults(run, top.values), place), path.parent):
            if job in jobs:
                raise UsageError(f"{place} repeats {job}")
            jobs.append(job)
    expectations = [path.parent / name for name in top.names("expectations")]
    return Matrix(jobs, top.parsed("time", units.seconds), top.count("seed", "an integer"), expectations)


def _with_defaults(run: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, "seed": NO_SEED, **run}
    for key, value in run.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | value
    return merged


def _jobs(run: _Table, folder: Path) -> Iterator[Job]:
    suites = run.names("suites")
    if not suites:
        raise UsageError(f"{run.place}: `suites` must name some of {', '.join(GENERATING_SUITES)}")
    runtime_options = run.get("runtime_options", dict, "a table") or {}
    common = Job(
        "",
        runtime_command=run.get("runtime_command", str, "a string"),
        runtime_options={key: str(value) for key, value in runtime_options.items()},
        dtypes=run.names("dtypes"),
        modes=run.names("modes"),
        seed=run.get("seed", int, "an integer"),
        timeout=run.parsed("timeout", units.seconds) or DEFAULT_TIMEOUT,
        memory_limit=run.parsed("memory_limit", units.size_in_bytes) or DEFAULT_MEMORY_LIMIT,
        optional=bool(run.get("optional", bool, "true or false")),
    )
    for target, runtime in _pairs(run):
        for suite in suites:
            if suite not in GENERATING_SUITES and not importlib.util.find_spec(
                suite.partition(".")[0] or "_"
            ):
                raise UsageError(f"{run.place}: unknown suite {suite!r}; use {', '.join(GENERATING_SUITES)}")
            options = _suite_options(run, suite, folder)
            job = dataclasses.replace(common, suite=suite, target=target, runtime=runtime, options=options)
            try:
                check_job(job)
            except UsageError as error:
                raise UsageError(f"{run.place}: {error}") from None
            yield job


def _suite_options(run: _Table, suite: str, folder: Path) -> dict[str, Any]:
    if suite not in _SUITE_KEYS:  # A module of the user's own.
        return dict(run.get("options", dict, "a table") or {})
    table, kinds = (
        _Table(run.get(suite, dict, "a table") or {}, f"{run.place}, `{suite}`"),
        _SUITE_KEYS[suite],
    )
    check_keys(table.values, kinds, table.place)
    options: dict[str, Any] = {}
    for key, value in table.values.items():
        if kinds[key] is list:
            options[key] = list(table.names(key))
        elif kinds[key] is bool:
            options[key] = table.get(key, bool, "true or false")
        else:
            options[key] = None if value == "all" else table.count(key, 'a count, or "all"')
    if "models" in options:
        options["models"] = [
            str(folder / name) if (folder / name.partition(":")[0]).exists() else name
            for name in options["models"]
        ]
    return options


def _pairs(run: _Table) -> list[tuple[str, str | None]]:
    """A built-in runtime goes with those of the targets that it runs; a vendor's goes with all."""
    targets, runtimes = run.names("targets") or ("stablehlo",), run.names("runtimes")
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
            raise UsageError(f"{run.place}: none of the {others} {name}")
    return list(pairs)


@dataclass(frozen=True)
class _Table:
    values: Mapping[str, Any]
    place: str

    def get(self, key: str, kind: type, description: str) -> Any:
        if key in self.values and type(self.values[key]) is not kind:
            raise UsageError(f"{self.place}: `{key}` must be {description}")
        return self.values.get(key)

    def count(self, key: str, description: str) -> int | None:
        value: int | None = self.get(key, int, description)
        if value is not None and value < 0:
            raise UsageError(f"{self.place}: `{key}` cannot be negative")
        return value

    def names(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key, [])
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"{self.place}: `{key}` must be a list of strings")
        return tuple(dict.fromkeys(names))

    def parsed(self, key: str, parse: Callable[[object], Any]) -> Any:
        try:
            return parse(self.values[key]) if key in self.values else None
        except ValueError as error:
            raise UsageError(f"{self.place}, `{key}`: {error}") from None
