"""A trace as a table."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .findings import NodeRow


def _number(value: object) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _place(row: NodeRow) -> str:
    origin = row.origin
    line = f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""
    return " ".join(filter(None, [line, origin.module, "(backward)" * origin.backward]))


def header_and_cells(rows: Sequence[NodeRow], half: bool) -> tuple[list[str], list[list[str]]]:
    """At a half precision, magnitudes take the place of the signed range."""
    ranges = ["largest", "smallest", "flushed"] if half else ["min", "max"]
    header = ["node", "source", "shape", "dtype", *ranges, "first values", "error", "own error", ""]
    table = []
    for row in rows:
        flushed = f"{row.flushed:.1%}" if row.flushed else ""
        extremes = [row.largest, row.smallest, flushed] if half else [row.low, row.high]
        marks = ["OVERFLOWS"] * row.overflows + {"pass": [], "wrong": ["DIVERGES"]}.get(
            row.verdict, [row.verdict]
        )
        first = " ".join(map(_number, row.first))
        cells = [
            row.name,
            _place(row),
            list(row.shape),
            row.dtype,
            *extremes,
            first,
            row.error,
            row.own_error,
        ]
        table.append([*map(_number, cells), " ".join(marks)])
    return header, table
