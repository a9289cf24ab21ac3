"""Failures grouped by kind, and the folder that each group gets."""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance._support.paths import inside
from conformance.results import Reproducer, Result

from .report import Row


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
    return f"{subject} ({setting})"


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
