"""A run's results, and report.json."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import importlib.metadata
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from conformance._support.plain import to_plain
from conformance.expectations import Expectation, Expectations
from conformance.jobs import Job
from conformance.results import Result
from exporter._support.stored import convert, read_document

FORMAT_VERSION = 1
REPORT_FILE = "report.json"
_PACKAGES = ("export-mlir", "torch", "jaxlib", "onnxruntime", "iree-base-compiler", "hypothesis")


class Ending(enum.StrEnum):
    COMPLETE = "complete"
    OUT_OF_TIME = "out of time"
    FAILURE_LIMIT = "stopped at the failure limit"
    INTERRUPTED = "interrupted"


class _Problem(msgspec.Struct):
    job: int
    message: str


class _Position(msgspec.Struct):
    job: int
    item: int


class _ReportFile(msgspec.Struct, kw_only=True):
    """report.json, without the conclusions that `Findings` adds for its readers."""

    version: int
    started: str
    seconds: float
    ending: Ending
    jobs: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]  # Each is a Job.
    expectations: tuple[Expectation, ...]
    versions: dict[str, str]
    shard: tuple[int, int]
    targets: list[str]
    problems: list[_Problem]
    unfinished: list[int]
    results: list[dict[str, Any]]  # Each holds the keys of a _Position and of a Result.


@dataclass(frozen=True, slots=True)
class Row:
    job: int
    position: int  # Of its item in the job's plan.
    result: Result
    expectation: Expectation | None

    @property
    def unexpected(self) -> bool:
        return self.result.verdict.is_failure and self.expectation is None

    @property
    def folder(self) -> str:
        """Where a failure's reproducer is, relative to the report. Failures of one kind share it."""
        kind = (*self.result.kind, *["expected"] * (self.expectation is not None))
        digest = hashlib.sha256(ascii(kind).encode()).hexdigest()[:8]
        words = re.findall(r"[A-Za-z0-9_]+", f"{self.result.verdict} {self.result.kind[-1]}")
        return f"failures/{'-'.join(words)[:60]}-{digest}"

    @property
    def size(self) -> tuple[int, ...]:
        """The smallest failure represents its kind, whatever the order of the results."""
        source = self.result.reproducer.source if self.result.reproducer else ""
        return (not source, len(source), len(self.result.operators), self.job, self.position)


@dataclass
class Report:
    jobs: list[Job]
    shard: tuple[int, int]
    targets: list[str]  # Those of the jobs' targets that this part of the run is for.
    started: str
    versions: dict[str, str]
    seconds: float = 0.0
    ending: Ending = Ending.COMPLETE
    problems: dict[int, str] = field(default_factory=dict)  # Why a job could not run.
    unfinished: list[int] = field(default_factory=list)  # The jobs with items left.
    _rows: list[Row] = field(default_factory=list)

    @classmethod
    def begin(
        cls, jobs: Sequence[Job], shard: tuple[int, int] = (1, 1), targets: Sequence[str] = ()
    ) -> Report:
        versions = {"python": ".".join(platform.python_version_tuple()[:2])}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        chosen = sorted(set(targets) or {job.target for job in jobs})
        return cls(list(jobs), shard, chosen, datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"), versions)

    @property
    def expectations(self) -> Expectations:
        return self.jobs[0].expectations

    @property
    def identity(self) -> dict[str, Any]:
        """What must be equal for two runs to be parts of one."""
        return {
            "jobs": [job.to_json() for job in self.jobs],
            "expectations": [entry.to_json() for entry in self.expectations.entries],
            "versions": self.versions,
            "shard": list(self.shard),
            "targets": self.targets,
        }

    @property
    def is_part(self) -> bool:
        return self.shard != (1, 1) or any(job.target not in self.targets for job in self.jobs)

    @property
    def rows(self) -> list[Row]:
        """In the order of the plans."""
        self._rows.sort(key=lambda row: (row.job, row.position))
        return self._rows

    @property
    def has_blocked_job(self) -> bool:
        return any(not self.jobs[number].optional for number in self.problems)

    def add(self, job: int, position: int, result: Result) -> Row:
        if result.reproducer:
            result = dataclasses.replace(result, reproducer=dataclasses.replace(result.reproducer, files={}))
        self._rows.append(Row(job, position, result, self.expectations.explaining(result)))
        return self._rows[-1]

    def to_json(self) -> dict[str, Any]:
        stored = _ReportFile(
            version=FORMAT_VERSION,
            started=self.started,
            seconds=self.seconds,
            ending=self.ending,
            **self.identity,
            problems=[_Problem(*problem) for problem in sorted(self.problems.items())],
            unfinished=self.unfinished,
            results=[
                to_plain(_Position(row.job, row.position))
                | row.result.to_json()
                | ({"expected": row.expectation.origin} if row.expectation else {})
                for row in self.rows
            ],
        )
        return dict(to_plain(stored))


def report_file(path: Path) -> Path:
    return path / REPORT_FILE if path.is_dir() else path


def read_report(path: Path) -> Report:
    """From report.json, or from its folder."""
    path = report_file(path)
    refusal = f"{path} is not a conformance report"
    stored = convert(read_document(path, "JSON", FORMAT_VERSION), _ReportFile, refusal)
    jobs = [convert(job, Job, f"{refusal}: job {number}") for number, job in enumerate(stored.jobs, 1)]
    report = Report(
        [dataclasses.replace(job, expectations=Expectations(stored.expectations)) for job in jobs],
        stored.shard,
        stored.targets,
        stored.started,
        stored.versions,
        stored.seconds,
        stored.ending,
        {problem.job: problem.message for problem in stored.problems},
        stored.unfinished,
    )
    for number, row in enumerate(stored.results, 1):
        place = f"{refusal}: result {number}"
        position = convert(row, _Position, place)
        report.add(position.job, position.item, convert(row, Result, place))
    return report
