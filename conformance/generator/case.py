"""A generated model."""

from __future__ import annotations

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
