"""The typed values that steps take and give, and the ranges that operators accept."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

from .parts import Shape, kind_of

# A tensor as eager computes it, and as it would be with rounding errors pushed one way and the other.
Shadowed = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(eq=False, repr=False)
class Value:
    name: str
    runs: list[Shadowed]  # One for each set of sizes that the case runs at.
    flows: bool = False  # Whether it has a gradient.
    error: float = 0.0  # The relative rounding error allowed for on the way here; 0 if there is none.
    is_label: bool = False  # Its elements are only ever compared, never computed with.

    def __post_init__(self) -> None:
        example = self.runs[0][0]
        self.shape: Shape = tuple(example.shape)
        self.rank = len(self.shape)
        self.numel = math.prod(self.shape)
        self.dtype = str(example.dtype).removeprefix("torch.")
        self.kind = kind_of(self.dtype)

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def extremes(self) -> tuple[float, float, float]:
        """The least and the greatest element, and the least magnitude."""
        if not self.numel:
            return math.inf, -math.inf, math.inf
        elements = torch.cat([run[0].flatten() for run in self.runs]).double()
        return elements.min().item(), elements.max().item(), elements.abs().min().item()

    def varies(self, axis: int) -> bool:
        return any(run[0].shape[axis] != self.shape[axis] for run in self.runs)


@dataclass(frozen=True)
class Domain:
    low: float = -math.inf
    high: float = math.inf
    gap: float = 0.0  # The least magnitude.

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high and abs(number) >= self.gap

    def covers(self, value: Value) -> bool:
        if self == ANY:
            return True
        low, high, least = value.extremes
        return self.low <= low and high <= self.high and least >= self.gap


ANY = Domain()
POSITIVE = Domain(0.05)
NONZERO = Domain(gap=0.1)
UNIT = Domain(-0.95, 0.95)
PROBABILITY = Domain(0.03, 0.97)
MODERATE = Domain(-5, 5)
