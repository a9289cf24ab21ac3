"""Writes a corpus: its cases, its index and its replayer."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from pathlib import Path

from conformance._support.paths import inside
from conformance.reports.report import Report
from conformance.results import Result, Verdict
from exporter._support.stored import write_whole
from exporter.errors import UsageError

from . import replayer
from .script import standalone_source

SCRIPT_FILE = "replay.py"
# The reports of the run that freezes the cases.
RUN_FOLDER = "freeze"


class CorpusWriter:
    """An earlier corpus in the folder stays whole until `finish`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._staged = folder, folder / RUN_FOLDER / "cases"
        self._cases: dict[str, replayer.IndexedCase] = {}
        ours = (folder / replayer.INDEX_FILE).is_file() or (folder / RUN_FOLDER / "journal.jsonl").is_file()
        if folder.is_dir() and not ours and any(folder.iterdir()):
            raise UsageError(f"{folder} holds files but no corpus, and will not be overwritten")

    def add(self, result: Result) -> None:
        if result.verdict is not Verdict.PASS or not result.reproducer:
            return
        words = "-".join(re.findall(r"[A-Za-z0-9_]+", result.case))[-60:]
        name = f"{words}-{hashlib.sha256(ascii(result.key).encode()).hexdigest()[:8]}"
        shutil.rmtree(self._staged / name, ignore_errors=True)
        for relative, content in result.reproducer.files.items():
            path = inside(self._staged / name, relative)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        self._cases[name] = {
            "name": result.case,
            "folder": f"cases/{name}",
            "calls": sum(relative.startswith("inputs") for relative in result.reproducer.files),
            "operators": list(result.operators),
            "dtype": result.dtype,
            "mode": result.mode,
            "facts": list(map(dict, result.facts)),
        }

    def finish(self, report: Report) -> int:
        """Put the corpus in place. Returns the number of its cases."""
        if not self._cases:
            return 0
        (self._folder / replayer.INDEX_FILE).unlink(missing_ok=True)
        shutil.rmtree(self._folder / "cases", ignore_errors=True)
        (self._folder / "cases").mkdir()
        for name in self._cases:
            (self._staged / name).rename(self._folder / "cases" / name)
        shutil.rmtree(self._staged)
        index: replayer.Index = {
            "version": replayer.CORPUS_VERSION,
            "target": report.jobs[0].target,
            "versions": report.versions,
            "cases": [self._cases[name] for name in sorted(self._cases)],
        }
        write_whole(self._folder / SCRIPT_FILE, standalone_source(replayer))
        write_whole(self._folder / replayer.INDEX_FILE, json.dumps(index, indent=1) + "\n")
        return len(self._cases)
