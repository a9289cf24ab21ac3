"""Durations and sizes as people write them."""

from __future__ import annotations

import re
from collections.abc import Mapping


def seconds(value: object) -> float:
    return _quantity(
        value, {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}, "a duration such as 90, 10m or 2h"
    )


def size_in_bytes(value: object) -> int:
    units = {
        prefix + suffix: 1 << shift for prefix, shift in (("m", 20), ("g", 30)) for suffix in ("", "b", "ib")
    }
    return int(_quantity(value, units, "a size such as 512M or 4G"))


def _quantity(value: object, units: Mapping[str, int], expected: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+) ?([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(f"{value!r} is not {expected}")
    return float(match[1]) * units[match[2]]
