"""The conclusions drawn from a report. Every format shows these, so that they never disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.expectations import Expectation
from conformance.results import Verdict

from .baseline import compare
from .coverage import refusals, stale_expectations, tally
from .failures import Failure, command_line, group_failures, title
from .report import Ending, Report, Row
from .target_coverage import target_coverage
from .text import shortened

EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class Section:
    """A list under a heading."""

    heading: str
    tone: str  # "bad", "good" or "note"
    lines: list[str]


class Findings:
    def __init__(self, report: Report, out: Path, baseline: Report | None = None) -> None:
        self.report, self.out = report, out
        self.verdicts = Counter(row.result.verdict for row in report.rows)
        self.tallies = tally(report.rows)
        self.target_coverage = target_coverage(report)
        self.failures = group_failures(report.rows)
        self.now_passing, self.unmatched = stale_expectations(report)
        self.changes = compare(baseline, report) if baseline else None
        # The results that fail the run.
        self.offending = (
            self.changes.regressions if self.changes else [r for r in report.rows if r.unexpected]
        )

    @property
    def exit_code(self) -> int:
        if self.report.ending is Ending.INTERRUPTED:
            return EXIT_INTERRUPTED
        if self.report.has_blocked_job:
            return 2
        return 1 if self.offending else 2 if self._proves_nothing else 0

    @property
    def _proves_nothing(self) -> bool:
        # A part can have no pass, as when there are fewer items than shards.
        return not self.verdicts[Verdict.PASS] and not self.report.is_part

    @property
    def headline(self) -> str:
        report = self.report
        unexpected = sum(row.unexpected for row in report.rows)
        parts = [f"{self.verdicts[Verdict.PASS]:,} of {count(len(report.rows), 'case')} passed"]
        if self._proves_nothing:
            parts = [
                f"None of {count(len(report.rows), 'case')} passed" if report.rows else "No case was run"
            ]
        if self.changes:
            parts.append(count(len(self.offending), "regression"))
        if unexpected:
            kinds = sum(failure.row.unexpected for failure in self.failures)
            parts.append(f"{count(unexpected, 'unexpected failure')} of {count(kinds, 'kind')}")
        if expected := sum(failure.count for failure in self.failures) - unexpected:
            parts.append(count(expected, "expected failure"))
        parts += [f"{self.verdicts[each]:,} {each}" for each in self.columns[1:] if not each.is_failure]
        if report.problems:
            parts.append(f"{count(len(report.problems), 'job')} could not run")
        ending = "" if report.ending is Ending.COMPLETE else f" ({report.ending})"
        return f"{', '.join(parts)}{ending}"

    @property
    def particulars(self) -> str:
        report = self.report
        seeds = ", ".join(map(str, sorted({job.seed for job in report.jobs})))
        shard = [f"shard {report.shard[0]}/{report.shard[1]}"] * (report.shard != (1, 1))
        versions = [f"{name} {version}" for name, version in report.versions.items()]
        return ", ".join([report.started, f"{report.seconds:,.0f} s", f"seed {seeds}", *shard, *versions])

    @property
    def columns(self) -> list[Verdict]:
        return [verdict for verdict in Verdict if verdict is Verdict.PASS or self.verdicts[verdict]]

    @property
    def table(self) -> list[list[str]]:
        """The counts for each suite and setting, under a row of headings."""
        return [["", *self.columns, "operators covered"]] + [
            [
                job,
                *(f"{each.verdicts[verdict]:,}" for verdict in self.columns),
                f"{len(each.covered)} of {len(each.operators)}",
            ]
            for job, each in self.tallies.items()
        ]

    @property
    def change_sections(self) -> list[Section]:
        if (changes := self.changes) is None:
            return []
        coverage = [
            f"{change.job}: from {change.before} to {change.after} operators"
            + f"; lost {', '.join(change.lost)}" * bool(change.lost)
            + f"; gained {', '.join(change.gained)}" * bool(change.gained)
            for change in changes.coverage
        ]
        sections = [
            Section("New failures", "bad", [describe(failure) for failure in changes.new_failures]),
            Section("Passed before, now unsupported", "bad", _titles(changes.newly_unsupported)),
            Section("New passes", "good", _titles(changes.new_passes)),
            Section("Coverage changes", "note", coverage),
        ]
        unchanged = f"Nothing changed. Cases of the baseline that were not run: {changes.not_run:,}."
        return [section for section in sections if section.lines] or [
            Section("Baseline", "good", [unchanged])
        ]

    @property
    def note_sections(self) -> list[Section]:
        report = self.report
        problems = [f"{report.jobs[job]}: {message}" for job, message in report.problems.items()]
        unfinished = [str(report.jobs[job]) for job in report.unfinished] if len(report.jobs) > 1 else []
        steered = " (fuzz steers around listed faults)" * any(job.suite == "fuzz" for job in report.jobs)
        causes = [
            f"{cause}: {count(len(rows), 'case')} ({', '.join(shortened(_cases(rows), 3))})"
            for cause, rows in refusals(report.rows)
        ]
        sections = [
            Section("The target's operators", "note", [each.summary for each in self.target_coverage]),
            Section("Unsupported, by cause", "note", causes),
            Section("Could not run", "bad" if report.has_blocked_job else "note", problems),
            Section("Not finished", "note", unfinished),
            Section("Expectations that now pass", "good", _entries(self.now_passing)),
            Section(f"Expectations that matched nothing{steered}", "note", _entries(self.unmatched)),
        ]
        return [section for section in sections if section.lines]

    def command(self, failure: Failure) -> str:
        return command_line(failure.result, self.out / failure.row.folder)

    def to_json(self) -> dict[str, Any]:
        data = self.report.to_json()
        results = data.pop("results")
        data |= {
            "exit_code": self.exit_code,
            "counts": {verdict.value: self.verdicts[verdict] for verdict in Verdict},
            "coverage": {job: sorted(each.covered) for job, each in self.tallies.items()},
            "failures": [self._failure_json(failure) for failure in self.failures],
            "now_passing": [entry.origin for entry in self.now_passing],
            "unmatched": [entry.origin for entry in self.unmatched],
        }
        if self.target_coverage:
            data["target_coverage"] = [each.to_json() for each in self.target_coverage]
        if changes := self.changes:
            data["changes"] = {
                "new_failures": [row.result.key for row in changes.failing],
                "newly_unsupported": [row.result.key for row in changes.newly_unsupported],
                "new_passes": [row.result.key for row in changes.new_passes],
                "coverage": [vars(change) for change in changes.coverage],
                "not_run": changes.not_run,
            }
        return data | {"results": results}

    def _failure_json(self, failure: Failure) -> dict[str, Any]:
        return failure.result.to_json() | {
            "count": failure.count,
            "folder": failure.row.folder,
            "expected": failure.row.expectation and failure.row.expectation.origin,
        }


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe(failure: Failure) -> str:
    return f"{failure.result.verdict}: {title(failure.result)}" + f", {failure.count} cases" * (
        failure.count > 1
    )


def _titles(rows: Iterable[Row]) -> list[str]:
    titles = Counter(title(row.result) for row in rows)
    return [text + f", {number} cases" * (number > 1) for text, number in titles.items()]


def _cases(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row.result.case for row in rows))


def _entries(entries: Iterable[Expectation]) -> list[str]:
    return [
        f"{entry.origin}, {' '.join(entry.target_operators or entry.operators)}: {entry.reason}"
        for entry in entries
    ]
