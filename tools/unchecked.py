"""Exports without run-time checks and without the clamps that go with them, to measure what they cost."""

from __future__ import annotations

from typing import Any

from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.execution.program import Program
from exporter.frontend.capture import capture_forward
from exporter.passes import Pass, checks

_ADDING_CHECKS = ("check-overflow", "make-safe", "wrap-sums")


class _UncheckedStages(Stages):
    def _optimizations(self) -> list[Pass]:
        drop = Pass("drop-checks", lambda graph: checks.drop_checks(graph, clamps=False))
        return [drop, *super()._optimizations()]

    def _legalization(self) -> list[Pass]:
        return [step for step in super()._legalization() if step.name not in _ADDING_CHECKS]


def export_unchecked(model: Any, inputs: tuple[Any, ...], target: str) -> Program:
    return Program.of(_UncheckedStages(capture_forward(model, inputs, None, None), ExportOptions(target)))
