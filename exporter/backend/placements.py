"""The record of which operators ran where."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

REPORT_VERSION = 1


@dataclass(frozen=True)
class Placement:
    """Where one part of one graph ran."""

    graph: str
    operators: tuple[str, ...]
    place: str  # The runtime's name, or "eager".
    reason: str = ""

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.graph}: {', '.join(dict.fromkeys(self.operators))} ran on {self.place}{reason}"


_PLACEMENTS: list[Placement] = []


def compile_report(clear: bool = False) -> list[Placement]:
    """Where each part of each graph that torch.compile has run so far was placed. `clear` forgets them."""
    placements = list(_PLACEMENTS)
    if clear:
        _PLACEMENTS.clear()
    return placements


def note(placement: Placement, dump: Path | None) -> None:
    _PLACEMENTS.append(placement)
    if dump is not None:
        dump.mkdir(parents=True, exist_ok=True)
        report = {"format_version": REPORT_VERSION, "placements": list(map(dataclasses.asdict, _PLACEMENTS))}
        (dump / "report.json").write_text(json.dumps(report, indent=2), encoding="utf-8")
