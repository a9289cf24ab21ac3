"""Checks the name of a file that a command will write, before the work begins."""

from __future__ import annotations

import os
from pathlib import Path

from exporter.errors import UsageError


def output_file(name: str, option: str, suffix: str) -> Path:
    """The suffix is required, so that a slip cannot overwrite the model or its weights."""
    path = Path(name).expanduser()
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UsageError(f"{option} {name}: name a file that ends in {suffix}")
    return path
