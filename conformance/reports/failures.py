"""Failures grouped by kind, and the folder that each group gets."""

from __future__ import annotations

import glob
import json
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance._support.paths import inside
from conformance.expectations import Expectation
from conformance.results import Reproducer, Result, Verdict

from .report import Report, Row
from .text import printable, shortened

_MOST_NAMED = 4


@dataclass(frozen=True)
class Failure:
    """The smallest failure of a kind, and how many there were."""

    row: Row
    count: int

    @property
    def result(self) -> Result:
        return self.row.result


def group_failures(rows: Iterable[Row]) -> list[Failure]:
    """The unexpected ones first."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row.result.verdict.is_failure:
            groups.setdefault(row.folder, []).append(row)
    failures = [Failure(min(group, key=lambda row: row.size), len(group)) for group in groups.values()]
    return sorted(failures, key=lambda failure: not failure.row.unexpected)


def title(result: Result) -> str:
    subject = (
        ", ".join(dict.fromkeys(result.operators)) if 0 < len(set(result.operators)) <= 4 else result.case
    )
    setting = ", ".join(filter(None, (result.dtype, result.mode, f"{result.target}/{result.runtime}")))
    if result.target_operators:
        subject = f"{', '.join(shortened(list(result.target_operators), _MOST_NAMED))}, from {subject}"
    return f"{subject} ({setting})"


def expectations_of(report: Report) -> list[Expectation]:
    """Entries that explain the unexpected failures: one for each kind, as narrow as its cases allow."""
    kinds: dict[tuple[str, ...], list[Result]] = {}
    for row in report.rows:
        if row.unexpected and row.result.verdict is not Verdict.INTERNAL_ERROR:  # That is no runtime's fault.
            kinds.setdefault(row.result.kind, []).append(row.result)
    return list(map(_expectation, kinds.values()))


def _expectation(results: list[Result]) -> Expectation:
    first = results[0]
    reason = printable(" ".join(first.detail.split()))[:200] or first.verdict.value
    when: dict[str, object] = {"runtime": _literal(first.runtime)}
    if not first.target_facts:
        if all(result.operators for result in results):
            operators = {name for result in results for name in result.operators}
            return Expectation(tuple(map(_literal, sorted(operators))), (first.verdict.value,), reason, when)
        when["case"] = sorted({_literal(result.case) for result in results})
        return Expectation(("*",), (first.verdict.value,), reason, when)
    rows = [result.target_facts[-1] for result in results]
    if all("dtype" in row for row in rows):
        when["dtype"] = sorted({row["dtype"] for row in rows})
    if makers := set.intersection(*(set(row["after"]) for row in rows)):
        when["after"] = {"any": min(makers)}
    name = _literal(rows[0]["target_operator"])
    return Expectation(("*",), (first.verdict.value,), reason, when, target_operators=(name,))


def _literal(name: str) -> str:
    return glob.escape(printable(name))


def command_line(result: Result, folder: Path | str) -> str:
    words = result.reproducer.command if result.reproducer else ()
    # A vendor's command has a {folder} of its own.
    vendors = {index + 1 for index, word in enumerate(words) if word == "--runtime-command"}
    return shlex.join(
        word if index in vendors else word.replace("{folder}", str(folder))
        for index, word in enumerate(words)
    )


class FailureFolders:
    """Keeps the smallest failure of each kind on disk. Folders of kinds that do not recur are left alone."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._written: dict[str, tuple[int, ...]] = {}

    def offer(self, row: Row, result: Result) -> None:
        """`result` is the row's, still with its files."""
        if row.folder in self._written and self._written[row.folder] <= row.size:
            return
        self._written[row.folder] = row.size
        folder = self._out / row.folder
        shutil.rmtree(folder, ignore_errors=True)
        reproducer = result.reproducer or Reproducer()
        texts = {
            "model.py": reproducer.source,
            "command.txt": reproducer.command and command_line(result, folder) + "\n",
            "result.json": json.dumps(row.result.to_json(), indent=2) + "\n",
        }
        files = {name: text.encode(errors="backslashreplace") for name, text in texts.items() if text}
        for name, content in {**reproducer.files, **files}.items():
            path = inside(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
