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
from typing import Any

from conformance._support.stored import read_json
from conformance.expectations import Expectation, Expectations
from conformance.jobs import Job
from conformance.results import Result
from exporter.errors import UsageError

FORMAT_VERSION = 1
REPORT_FILE = "report.json"
_PACKAGES = ("export-mlir", "torch", "jaxlib", "onnxruntime", "iree-base-compiler")


class Ending(enum.StrEnum):
    COMPLETE = "complete"
    OUT_OF_TIME = "out of time"
    FAILURE_LIMIT = "stopped at the failure limit"
    INTERRUPTED = "interrupted"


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
        """The least of a kind stands for it, whatever the order in which they came."""
        source = self.result.reproducer.source if self.result.reproducer else ""
        return (not source, len(self.result.operators), len(source), self.job, self.position)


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
            "expectations": self.expectations.to_json(),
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
        return {
            "version": FORMAT_VERSION,
            "started": self.started,
            "seconds": self.seconds,
            "ending": self.ending.value,
            **self.identity,
            "problems": [{"job": job, "message": message} for job, message in sorted(self.problems.items())],
            "unfinished": self.unfinished,
            "results": [
                {"job": row.job, "item": row.position, **row.result.to_json()}
                | ({"expected": row.expectation.origin} if row.expectation else {})
                for row in self.rows
            ],
        }


def report_file(path: Path) -> Path:
    return path / REPORT_FILE if path.is_dir() else path


def read_report(path: Path) -> Report:
    """From report.json, or from its folder."""
    path = report_file(path)
    data = read_json(path, FORMAT_VERSION)
    try:
        expectations = Expectations.from_json(data["expectations"])
        index, count = data["shard"]
        report = Report(
            [Job.from_json(job, expectations) for job in data["jobs"]],
            (int(index), int(count)),
            list(map(str, data["targets"])),
            str(data["started"]),
            dict(data["versions"]),
            float(data["seconds"]),
            Ending(data["ending"]),
            {int(problem["job"]): str(problem["message"]) for problem in data["problems"]},
            list(data["unfinished"]),
        )
        for row in data["results"]:
            report.add(int(row["job"]), int(row["item"]), Result.from_json(row))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not a conformance report ({type(error).__name__}: {error})") from error
    return report
