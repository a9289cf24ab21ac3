"""Temporary folders. All are on record, so that a process that must end at once can still remove them."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

from .interrupts import deferred_interrupts

# Each folder with the process that made it: a forked child must not remove its parent's.
_OWNERS: dict[Path, int] = {}
_LOCK = threading.RLock()


class ScratchFolder:
    """Is removed at the end of a `with` block, or else when the object is dropped or Python exits."""

    def __init__(self, purpose: str = "") -> None:
        with deferred_interrupts():
            self.path = Path(tempfile.mkdtemp(prefix=f"export-mlir-{purpose}{'-' * bool(purpose)}"))
            track(self.path)
            weakref.finalize(self, discard, self.path)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        discard(self.path)


def track(folder: Path) -> None:
    """Put on record a folder whose contents may be thrown away."""
    _OWNERS[folder] = os.getpid()


def keep(folder: Path) -> None:
    """Take a folder off the record, before something that matters is moved into it."""
    with _LOCK:
        _OWNERS.pop(folder, None)


def discard(folder: Path) -> None:
    """Remove the folder if it is on record."""
    if _OWNERS.get(folder) == os.getpid():
        with deferred_interrupts():
            shutil.rmtree(folder, ignore_errors=True)
            if not folder.exists():
                _OWNERS.pop(folder, None)


def discard_all() -> None:
    """For the last moment of a process. Any other thread that calls `keep` afterwards waits for ever."""
    _LOCK.acquire()
    for folder in list(_OWNERS):
        discard(folder)
