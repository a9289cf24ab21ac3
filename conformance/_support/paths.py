"""Paths that come from stored or received data."""

from __future__ import annotations

from pathlib import Path

from exporter.errors import UsageError


def inside(folder: Path, relative: str) -> Path:
    """The path in the folder. Raises if the path leads out of the folder, even through a link."""
    path = folder / relative
    if "\0" in relative or folder.resolve() not in path.resolve().parents:
        raise UsageError(f"the path {relative!r} leads outside {folder}")
    return path
