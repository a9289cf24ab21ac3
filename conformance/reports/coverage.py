"""Which operators are covered, and which expectations have gone stale."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance.expectations import Expectation
from conformance.results import Verdict

from .report import Report, Row


@dataclass
class Tally:
    """The results of one suite on one target, runtime, dtype and mode."""

    verdicts: Counter[Verdict] = field(default_factory=Counter)
    operators: dict[str, set[Verdict]] = field(default_factory=lambda: defaultdict(set))

    @property
    def covered(self) -> set[str]:
        """The operators with a case that passed, and none that failed or was refused."""
        return {
            operator
            for operator, verdicts in self.operators.items()
            if verdicts - {Verdict.INCONCLUSIVE, Verdict.SKIPPED} == {Verdict.PASS}
        }


def tally(rows: Iterable[Row]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = defaultdict(Tally)
    for row in rows:
        result = row.result
        # A generated model mixes dtypes, so they do not divide its results.
        setting = () if result.suite in ("fuzz", "replay") else (result.dtype, result.mode)
        entry = tallies[
            ", ".join(filter(None, (f"{result.suite} on {result.target}/{result.runtime}", *setting)))
        ]
        entry.verdicts[result.verdict] += 1
        for operator in result.operators:
            entry.operators[operator].add(result.verdict)
    return dict(tallies)


def refusals(rows: Iterable[Row]) -> list[tuple[str, list[Row]]]:
    """The unsupported cases by their cause, the commonest first."""
    causes: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.result.verdict is Verdict.UNSUPPORTED:
            causes[row.result.kind[-1]].append(row)
    return sorted(causes.items(), key=lambda cause: -len(cause[1]))


def stale_expectations(report: Report) -> tuple[list[Expectation], list[Expectation]]:
    """The entries whose cases now all pass, and the user's entries that matched nothing."""
    if report.is_part:
        return [], []
    now_passing, unmatched = [], []
    others = [row.result for row in report.rows if row.result.verdict is not Verdict.PASS]
    for entry in report.expectations.entries:
        if any(entry.explains(result) for result in others):
            continue
        verdicts = {row.result.verdict for row in report.rows if entry.applies_to(row.result)}
        if verdicts - {Verdict.INCONCLUSIVE, Verdict.SKIPPED} == {Verdict.PASS} and not entry.is_blanket:
            now_passing.append(entry)
        elif not entry.shipped:
            unmatched.append(entry)
    return now_passing, unmatched
