"""Tells a full disk from other failures, so that no runtime or model is blamed for one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from exporter.errors import ArtifactError, DiskFull

_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PHRASES = re.compile(
    "|".join([
        *(re.escape(os.strerror(code)) for code in _CODES),
        "File size limit exceeded|SIGXFSZ",  # A process killed for exceeding its limit.
        "No usable temporary directory",  # From tempfile.
        r"\d+ requested and \d+ written",  # From NumPy.
    ])
)  # fmt: skip
_PROBE_BYTES = 1 << 18


def full_disk_in(text: str) -> DiskFull | None:
    """The error to raise if a message, or what a program printed, tells of a full disk."""
    lines = (line.strip() for line in text.splitlines() if _PHRASES.search(line))
    if (line := next(lines, None)) is None:
        return None
    return DiskFull(line if line.startswith("cannot write") else f"cannot write a file: {line}")


def full_disk_behind(error: BaseException) -> DiskFull | None:
    """The error to raise in this one's place, if a full disk caused it."""
    if isinstance(error, DiskFull):
        return error
    if isinstance(error, OSError) and error.errno in _CODES:
        return DiskFull(f"cannot write {error.filename or 'a file'}: {error.strerror}")
    return full_disk_in(str(error)) or (full_disk_behind(error.__cause__) if error.__cause__ else None)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Names the path in the error for a failed write, which the system's own error seldom does."""
    try:
        yield
    except OSError as error:
        kind = DiskFull if full_disk_behind(error) else ArtifactError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def drop_unwritable_output() -> None:
    """Python would fail again at exit on text that it could not print, and replace the exit code with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def require_room(folder: Path | None = None) -> None:
    """Raises DiskFull if the folder, by default the temporary one, has no room for a small file.

    Another program's failure is to be put to this test while its files are still there.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        if full_disk_behind(error):
            place = folder or tempfile.tempdir or "the temporary folder"
            raise DiskFull(f"cannot write in {place}: {error.strerror}") from None
