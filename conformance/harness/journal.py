"""Results stored as they come, a line for each item, so that a killed run can resume."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from conformance._support.plain import to_plain
from conformance.results import Result
from exporter._support.disk import writing
from exporter._support.nesting import parse_json
from exporter._support.stored import check_version
from exporter.errors import UsageError

FORMAT_VERSION = 1
JOURNAL_FILE = "journal.jsonl"
_END = b'{"finished": true}\n'


class _Header(msgspec.Struct):
    """The first line."""

    version: int
    settings: dict[str, Any]  # The report's `identity`.


@dataclass(frozen=True)
class Record:
    """A finished item: one of the lines after the header."""

    job: int
    position: int  # In the job's plan.
    name: str
    results: list[Result]
    clock: float  # Seconds into the run, over all its attempts.


def earlier_run(folder: Path) -> tuple[dict[str, Any], bool] | None:
    """The settings of the run in this folder, and whether it finished."""
    path = folder / JOURNAL_FILE
    try:
        with path.open("rb") as file:
            header = parse_json(file.readline())
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END)))
            finished = file.read() == _END
    except (OSError, ValueError):
        return None
    check_version(header, FORMAT_VERSION, path)
    try:
        return msgspec.convert(header, _Header).settings, finished
    except msgspec.ValidationError:
        return None


class Journal:
    """An open journal locks its folder against other runs."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL_FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another run is writing to {folder}; choose another --out") from None

    def restart(self, settings: Mapping[str, Any]) -> None:
        self._file.truncate(0)
        self._write(to_plain(_Header(FORMAT_VERSION, dict(settings))))

    def resume(self) -> Iterator[Record]:
        """The stored records. A last line that a kill cut short is dropped, and so its item runs again."""
        self._file.seek(0)
        length = len(self._file.readline())
        for number, line in enumerate(self._file, 2):
            if line == _END or not line.endswith(b"\n"):
                break
            try:
                record = msgspec.convert(parse_json(line), Record)
            except (ValueError, msgspec.ValidationError) as error:
                raise UsageError(
                    f"{self.path}, line {number}, is damaged ({error}); pass --restart to start again"
                ) from error
            length += len(line)
            yield record
        self._file.truncate(length)

    def add(self, record: Record) -> None:
        self._write(vars(record) | {"results": [result.to_json() for result in record.results]})

    def finish(self) -> None:
        self._write(json.loads(_END))

    def _write(self, data: Mapping[str, Any]) -> None:
        with writing(self.path):
            self._file.write(json.dumps(data).encode() + b"\n")
            self._file.flush()

    def close(self) -> None:
        with writing(self.path):  # What a failed write left in the buffer is tried again.
            self._file.close()
