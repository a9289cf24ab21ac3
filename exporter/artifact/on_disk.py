"""Remembers the folder that holds an artifact, and notices when its files change."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exporter._support.scratch import ScratchFolder

from .contents import Contents


class Stamp:
    """How some files in a folder look now."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder.resolve()
        self._paths = [self.folder / name for name in names]
        self._seen = self._look()

    @property
    def is_current(self) -> bool:
        return self._seen is not None and self._look() == self._seen

    def _look(self) -> list[tuple[int, ...]] | None:
        try:
            stats = [path.stat() for path in self._paths]
        except OSError:
            return None
        # `cp -p` can restore the time of modification, but not the time of change.
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


@dataclass(frozen=True)
class Location:
    stamp: Stamp
    # Keeps a temporary folder in being. None for a folder of the user's.
    scratch: ScratchFolder | None = None


LOCATIONS: weakref.WeakKeyDictionary[Contents[Any], Location] = weakref.WeakKeyDictionary()
