"""The options that several runtimes have."""

from __future__ import annotations

import math

from exporter._support.settings import Option

_MOST_THREADS = 4096


def _thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) > _MOST_THREADS:
        raise ValueError(text)
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


# 0 leaves the number to the engine, which usually takes all the cores.
THREADS: Option[int | None] = Option("threads", None, _thread_count, f"a number up to {_MOST_THREADS}")
TIMEOUT = Option("timeout", 600.0, _seconds, "a positive number of seconds")
