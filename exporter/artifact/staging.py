"""Replaces a set of files in a folder together, or not at all, and durably.

New files are written to a staging folder. The old ones then move into a subfolder of it, and the new ones
move out. One file, the key, leaves first and arrives last, so no reader sees a mix of old and new. If the
process dies while the key is absent, the staging folder has all that is needed to finish the moves.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from exporter._support import scratch
from exporter._support.interrupts import deferred_interrupts

STAGING_PREFIX = ".export-mlir-partial-"
_RETIRED = f"{STAGING_PREFIX}old"


@contextlib.contextmanager
def staging_in(parent: Path, destination: str = "") -> Iterator[Path]:
    """A scratch folder on the same file system. Unlike tempfile's, it has ordinary permissions.

    Those that killed processes left in `parent` are removed: all of them, or those made for `destination`.
    """
    prefix = STAGING_PREFIX + (f"{zlib.crc32(os.fsencode(destination)):08x}-" if destination else "")
    for other in parent.glob(f"{prefix}*"):
        with locked(other, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(other, ignore_errors=True)
    staging = parent / f"{prefix}{secrets.token_hex(6)}"
    try:
        scratch.track(staging)
        staging.mkdir()
        with locked(staging):
            yield staging
    finally:
        scratch.discard(staging)


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Keeps two exports, or an export and a reader, from interleaving, where the file system has locks.

    Gives False if another holds the lock and `wait` is false.
    """
    free = True
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
            except OSError as error:
                free = not isinstance(error, BlockingIOError)
        yield free


def sync(*paths: Path) -> None:
    """Have the disk hold each file's contents, or each folder's entries, where the system can say so."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        except PermissionError:  # A folder on Windows, or one that may be written but not listed.
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def publish(staging: Path, folder: Path) -> None:
    """The staging folder becomes `folder`, which does not exist yet. Missing parents are made."""
    sync(*staging.iterdir(), staging)
    with deferred_interrupts():
        new_parents = [parent for parent in folder.absolute().parents if not parent.exists()]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _holding_data(staging):
            staging.rename(folder)
        sync(*new_parents, staging.parent)


def replace_one(folder: Path, staging: Path, name: str) -> None:
    """A single file needs no key: every reader finds the old one or the new one, whenever the writer dies."""
    sync(staging / name)
    os.replace(staging / name, folder / name)
    sync(folder)


def swap(folder: Path, old: Sequence[str], staging: Path, new: Sequence[str]) -> None:
    """Move `old` out of the folder and `new` in from `staging`, in that order. A failure undoes it all.

    The key is the first of `old` and the last of `new`. The folder itself stays, with all else in it: it may
    be a mount point or someone's working directory.
    """
    retired = staging / _RETIRED
    moves = [(folder / name, retired / name) for name in old if os.path.lexists(folder / name)]
    moves += [(staging / name, folder / name) for name in new]
    sync(*(staging / name for name in new), staging)
    with deferred_interrupts(), _holding_data(staging, until=folder / new[-1]):
        retired.mkdir()
        begun = []
        try:
            for index, (source, destination) in enumerate(moves):
                if index in (0, 1, len(moves) - 1):  # The disk must not reorder the key's moves with others.
                    sync(retired, staging, folder)
                begun.append((source, destination))
                os.replace(source, destination)
            sync(folder)
        except BaseException:
            for source, destination in reversed(begun):
                if not os.path.lexists(source) and os.path.lexists(destination):
                    os.replace(destination, source)
            retired.rmdir()
            raise


@contextlib.contextmanager
def _holding_data(staging: Path, until: Path | None = None) -> Iterator[None]:
    """The staging folder is not to be thrown away in the block, nor afterwards if a swap is left undone."""
    scratch.keep(staging)
    try:
        yield
    finally:
        if until is None or os.path.lexists(until) or not (staging / _RETIRED).exists():
            scratch.track(staging)


@dataclass(frozen=True)
class UnfinishedSwap:
    """A `swap` whose process died while the folder lacked its key."""

    folder: Path
    staging: Path

    @classmethod
    def find(cls, folder: Path, key: str) -> UnfinishedSwap | None:
        if os.path.lexists(folder / key):
            return None
        stagings = (retired.parent for retired in folder.glob(f"{STAGING_PREFIX}*/{_RETIRED}"))
        return next((cls(folder, staging) for staging in stagings if (staging / key).is_file()), None)

    @property
    def retired(self) -> Path:
        """Where the old files are that have left the folder."""
        return self.staging / _RETIRED

    def path_of(self, name: str) -> Path:
        """Where the new file with this name is now."""
        return self.staging / name if (self.staging / name).exists() else self.folder / name

    def finish(self, old: Sequence[str], new: Sequence[str]) -> None:
        """Takes the names as `swap` did. This too may be cut short, and done again."""
        waiting = [name for name in new if (self.staging / name).exists()]
        sync(*(self.staging / name for name in waiting))
        for name in set(old) - set(new):
            (self.folder / name).unlink(missing_ok=True)
        for name in waiting:
            os.replace(self.staging / name, self.folder / name)
            sync(self.folder)
        shutil.rmtree(self.staging, ignore_errors=True)
