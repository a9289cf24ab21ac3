"""A generated model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from .parts import ModelParts
from .render import execute, render


class _Printer(Protocol):
    def text(self, text: str, /) -> None: ...


@dataclass(frozen=True, repr=False)
class Case(ModelParts):
    """One generated model. `source` is its model file, and `load` runs that file."""

    @property
    def gradients(self) -> bool:
        return self.recipe.mode == "gradients"

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(row["operator"] for row in self.facts)

    @property
    def facts(self) -> tuple[dict[str, Any], ...]:
        rows = [step.facts for step in self.steps]
        if training := self.training:
            rows.append({"operator": training.optimizer, **dict(training.keywords + training.settings)})
        return tuple(row | self.recipe.facts for row in rows)

    def labels_at(self, places: Iterable[tuple[str, str]]) -> set[int]:
        """The labels of the moves that made these operations, each given by its place and its layer."""
        lines = self.source.splitlines()
        start = next(at for at, line in enumerate(lines) if line.startswith("    def forward(")) + 1
        owners = [
            move.label for move, step in zip(self.recipe.moves, self.steps, strict=True) for _ in step.lines
        ]
        return {
            owner
            for place, layer in places
            for at, owner in enumerate(owners, start)
            if place.endswith(f"model.py:{at + 1}") or f"self.{layer.partition('.')[0]}(" in lines[at]
        }

    @property
    def source(self) -> str:
        return render(self)

    def load(self) -> dict[str, Any]:
        """The model file's names: `model` and `example_inputs`.

        Some cases also have `dynamic_shapes`, `other_inputs` or `invalid_inputs`.
        """
        return execute(self.source)

    def __repr__(self) -> str:
        return f"<Case ({self.recipe.mode})\n{self.source}>"

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        """Hypothesis shows a falsifying example through this hook."""
        printer.text(repr(self))
