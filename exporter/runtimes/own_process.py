"""Whether this process exists only to run a runtime. Asking imports nothing that isolation needs."""

from __future__ import annotations

_isolated = False


def is_isolated() -> bool:
    """Whether this is a runtime's own subprocess, which may crash without harm."""
    return _isolated


def mark_isolated() -> None:
    global _isolated
    _isolated = True
