"""The result of a check."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from exporter.artifact.manifest import Role

from .compare import INCONCLUSIVE, PASS, WRONG, worst_verdict

REPORT_VERSION = 1
_SHOWN = {Role.OUTPUT: 8, Role.UPDATE: 3, Role.GRADIENT: 3}
_MOST_FAILURES = 8
_RANK = {WRONG: 0, INCONCLUSIVE: 1, PASS: 2}


@dataclass(frozen=True)
class Row:
    """The comparison of one tensor in one call.

    Attributes:
        name: The output's name. A gradient or an update has the name of its input.
        role: `Role.OUTPUT`, `Role.GRADIENT` or `Role.UPDATE`.
        shape: The shape of eager's tensor.
        dtype: The dtype of eager's tensor.
        error: The error of the element that used the greatest share of its limit.
        limit: That element's limit.
        verdict: "pass", "inconclusive" or "wrong".
        call: 0 for the example inputs, and then one more for each of `other_inputs` or each training step.
        detail: For a tensor that did not pass, where and how it differs.
    """

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: str
    error: float
    limit: float
    verdict: str
    call: int = 0
    detail: str = ""

    @property
    def label(self) -> str:
        """The name as the table shows it, with the role and the call."""
        name = self.name if self.role is Role.OUTPUT else f"{self.role} of {self.name}"
        return f"{name} (call {self.call + 1})" if self.call else name


@dataclass(frozen=True)
class Cost:
    """How far a result of the quantised model is from the float model's.

    Attributes:
        name: The output, or in a ranking the layer.
        decibels: The ratio of the float result's energy to that of the difference. Each 6 dB is one bit.
        same_choice: The share of rows whose largest element is the same one, or None without rows.
    """

    name: str
    decibels: float
    same_choice: float | None

    def to_json(self) -> dict[str, Any]:
        """An infinite ratio becomes null."""
        return dataclasses.asdict(self) | {"decibels": _finite(self.decibels)}

    def __str__(self) -> str:
        choice = (
            ""
            if self.same_choice is None
            else f", and the same top class in {self.same_choice:.0%} of its rows"
        )
        return f"against float, {self.name} has a signal-to-noise ratio of {self.decibels:.1f} dB{choice}"


def _badness(row: Row) -> tuple[int, float]:
    return _RANK[row.verdict], -(row.error / row.limit if row.limit else math.inf if row.error else 0)


@dataclass(frozen=True)
class Report:
    """The result of `check`. `str(report)` is the table that the command line prints.

    Attributes:
        rows: One row for each compared tensor of each call.
        notes: Remarks on how the limits were found, and the runtime's own remarks.
        losses: For a training step, each step's loss in the program and in an independent eager run.
        costs: After an export with `quantize`, what that cost each output. This decides no verdict.
    """

    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()
    losses: tuple[tuple[float, float], ...] = ()
    costs: tuple[Cost, ...] = ()

    @property
    def verdict(self) -> str:
        """The worst verdict of any row: "pass", "inconclusive" or "wrong"."""
        return worst_verdict(row.verdict for row in self.rows)

    @property
    def passed(self) -> bool:
        """Whether every row passed. An inconclusive check has not passed."""
        return self.verdict == PASS

    @property
    def failures(self) -> list[Row]:
        """The rows that did not pass, worst first."""
        return sorted((row for row in self.rows if row.verdict != PASS), key=_badness)

    def summary(self) -> list[Row]:
        """The rows of the short table: a few outputs as they are, and the rest summed up, worst first."""
        shown = []
        for role, most in _SHOWN.items():
            rows = [row for row in self.rows if row.role is role]
            if role is not Role.OUTPUT or len(rows) > most:
                rows.sort(key=_badness)
            count = max(most, min(sum(row.verdict != PASS for row in rows), _MOST_FAILURES))
            if len(rest := rows[count:]) > 1:
                # The worst of the rest stands for them all.
                name = f"{len(rest)} more {role}s"
                rest = [Row(name, Role.OUTPUT, (), "", rest[0].error, rest[0].limit, rest[0].verdict)]
            shown += rows[:count] + rest
        return shown

    def to_json(self) -> dict[str, Any]:
        """The report as JSON data. An error, a limit or a loss that is not finite becomes null."""
        rows = [
            dataclasses.asdict(row)
            | {"shape": list(row.shape), "error": _finite(row.error), "limit": _finite(row.limit)}
            for row in self.rows
        ]
        verdict = {"passed": self.passed, "verdict": self.verdict}
        losses = [{"exported": _finite(ours), "eager": _finite(theirs)} for ours, theirs in self.losses]
        return {
            "format_version": REPORT_VERSION,
            **verdict,
            "rows": rows,
            "notes": list(self.notes),
            "losses": losses,
            "costs": [cost.to_json() for cost in self.costs],
        }

    def __str__(self) -> str:
        rows = self.summary()
        table = [["tensor", "shape", "dtype", "error", "limit", "verdict"]]
        for row in rows:
            shape = str(list(row.shape)) if row.dtype else ""
            table.append([row.label, shape, row.dtype, _number(row.error), _number(row.limit), row.verdict])
        lines = aligned(table)
        lines += [f"{row.label}: {row.detail}" for row in rows if row.detail]
        return "\n".join(
            [*lines, *(f"note: {note}" for note in self.notes), *map(str, self.costs[: _SHOWN[Role.OUTPUT]])]
        )


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _number(number: float) -> str:
    return f"{number:.1e}" if number else "0"
