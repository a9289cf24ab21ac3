"""A whole run: from jobs to a folder of reports."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.jobs import Job
from conformance.reports.failures import FailureFolders
from conformance.reports.report import Ending, Report
from conformance.results import Result
from exporter._support.disk import writing
from exporter._support.termination import ending_signals
from exporter.errors import UsageError

from .cluster import Cluster
from .journal import Journal, Record, earlier_run
from .pool import Pool, Workers
from .schedule import Schedule


@dataclass(frozen=True)
class Settings:
    """How to run. None of it changes the verdict on a case."""

    out: Path
    workers: int = 1
    scheduler: str | None = None
    shard: tuple[int, int] = (1, 1)
    targets: tuple[str, ...] = ()  # Empty: all.
    budget: float | None = None
    max_failures: int | None = None
    # None: only if the folder holds the same run, unfinished.
    resume: bool | None = False


class Observer:
    """Is told how a run is going."""

    def resumed(self, items: int) -> None:
        pass

    def result(self, result: Result) -> None:
        pass

    def new_failure(self, result: Result) -> None:
        """The first unexpected failure of its kind."""

    def tick(self, schedule: Schedule) -> None:
        pass


def run(jobs: Sequence[Job], settings: Settings, observer: Observer | None = None) -> Report:
    """Run the jobs, keeping the journal and the failures' folders. Ctrl-C ends with a partial report."""
    report = Report.begin(jobs, settings.shard, settings.targets)
    collector = _Collector(report, FailureFolders(settings.out), observer or Observer())
    with contextlib.closing(Journal(settings.out)) as journal:
        if _resumes(settings, report.identity):
            for record in journal.resume():
                collector.add(record)
            collector.observer.resumed(len(collector.done))
        else:
            journal.restart(report.identity)
        with contextlib.closing(_start_workers(jobs, settings)) as workers:
            _work(workers, journal, collector, settings)
        if report.ending is not Ending.INTERRUPTED and not report.has_blocked_job:
            journal.finish()
    return report


def _resumes(settings: Settings, identity: dict[str, Any]) -> bool:
    earlier = None if settings.resume is False else earlier_run(settings.out)
    if earlier is None:
        return False
    earlier_identity, finished = earlier
    if settings.resume and earlier_identity != identity:
        differing = ", ".join(key for key in identity if identity[key] != earlier_identity.get(key))
        raise UsageError(f"cannot resume: the run in {settings.out} differs in its {differing}")
    return earlier_identity == identity and (bool(settings.resume) or not finished)


def _start_workers(jobs: Sequence[Job], settings: Settings) -> Workers:
    suites = list(dict.fromkeys(job.suite for job in jobs))
    return Cluster(settings.scheduler, suites) if settings.scheduler else Pool(settings.workers, suites)


def _work(workers: Workers, journal: Journal, collector: _Collector, settings: Settings) -> None:
    report = collector.report
    schedule = Schedule(
        report.jobs,
        workers,
        shard=settings.shard,
        targets=settings.targets,
        done=frozenset(collector.done),
        budget=settings.budget,
        spent=report.seconds,
    )
    with _catching_interrupts() as interrupted:

        def should_stop() -> bool:
            collector.observer.tick(schedule)
            if interrupted.is_set():
                report.ending = Ending.INTERRUPTED
            elif settings.max_failures and len(collector.kinds) >= settings.max_failures:
                report.ending = Ending.FAILURE_LIMIT
            return report.ending is not Ending.COMPLETE

        for record in schedule.records(should_stop):
            journal.add(record)
            with writing(settings.out):
                collector.add(record)
    if report.ending is Ending.COMPLETE and any(backlog.open for backlog in schedule.backlogs):
        report.ending = Ending.OUT_OF_TIME
    report.seconds = round(schedule.clock, 3)
    report.problems = {backlog.number: backlog.problem for backlog in schedule.backlogs if backlog.problem}
    report.unfinished = [backlog.number for backlog in schedule.backlogs if backlog.open]


class _Collector:
    def __init__(self, report: Report, folders: FailureFolders, observer: Observer) -> None:
        self.report, self.observer = report, observer
        self.done: set[tuple[int, str]] = set()
        self.kinds: set[tuple[str, ...]] = set()
        self._folders = folders

    def add(self, record: Record) -> None:
        self.done.add((record.job, record.name))
        self.report.seconds = record.clock
        for result in record.results:
            row = self.report.add(record.job, record.position, result)
            self.observer.result(result)
            if result.verdict.is_failure:
                self._folders.offer(row, result)
            if row.unexpected and result.kind not in self.kinds:
                self.kinds.add(result.kind)
                self.observer.new_failure(result)


@contextlib.contextmanager
def _catching_interrupts() -> Iterator[threading.Event]:
    """Turns Ctrl-C, SIGTERM and SIGHUP into a flag, so that none can land in the middle of a write."""
    interrupted = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, *ending_signals()) if in_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
