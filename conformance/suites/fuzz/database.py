"""Failures in a Hypothesis example database, which runs with different output folders can share.

The values are recipes. Unlike a record of raw choices, a recipe outlives a change of the generator.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.reports.failures import group_failures
from conformance.reports.report import Report
from conformance.results import Verdict
from exporter._support.stored import read_document

from .replay import RECIPE_FILE, RECIPE_VERSION


class Database:
    """A runtime's failures are kept apart from those of other runtimes and targets."""

    def __init__(self, folder: Path, target: str, runtime: str) -> None:
        from hypothesis.database import DirectoryBasedExampleDatabase  # Too slow to import for --help.

        self._database = DirectoryBasedExampleDatabase(folder)
        self._key = json.dumps(["mlir-conformance fuzz", target, runtime]).encode()

    def recipes(self) -> dict[str, Any]:
        """As Hypothesis does, this passes over a value that it cannot read."""
        found = {}
        for value in self._database.fetch(self._key):
            try:
                recipe = json.loads(value)
            except (ValueError, RecursionError):
                continue
            if isinstance(recipe, dict) and recipe.get("version") == RECIPE_VERSION:
                found[f"example-{hashlib.sha256(value).hexdigest()[:8]}"] = recipe
        return dict(sorted(found.items()))

    def update(self, report: Report, out: Path, replayed: Mapping[str, Any]) -> None:
        """Keeps the smallest failure of each kind, in place of those that were replayed and judged."""
        for row in report.rows:
            recipe = replayed.get(row.result.case.removeprefix("replay of "))
            if recipe and (row.result.verdict is Verdict.PASS or row.result.verdict.is_failure):
                self._database.delete(self._key, _value(recipe))
        for failure in group_failures(report.rows):
            if (path := out / failure.row.folder / RECIPE_FILE).exists():
                self._database.save(self._key, _value(read_document(path, "JSON", RECIPE_VERSION)))


def _value(recipe: Mapping[str, Any]) -> bytes:
    return json.dumps(recipe, sort_keys=True).encode()
