"""The names and traits of an operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .values import ANY, Domain


@dataclass(frozen=True)
class Traits:
    """What an operator asks of its first operand, and how it treats rounding errors."""

    family: str
    kinds: str = "f"  # Floats, integers, bool.
    ranks: Sequence[int] = range(6)
    least: int = 1  # The smallest size of any axis.
    domain: Domain = ANY
    half: bool = True  # Whether eager has it for float16 and bfloat16.
    exact: bool = False  # It only moves, selects or compares, and so adds no rounding error.
    sharp: bool = False  # Its value or its gradient jumps somewhere.
    untied: bool = False  # PyTorch leaves its result on a tie unspecified.
    nonfinite: bool = False  # Its result on NaN and infinities does not depend on the algorithm.
    random: bool = False
    differentiable: bool = True


@dataclass(frozen=True)
class OperatorSpec:
    """An operator without its rule, which is all that a draft needs to know."""

    key: str  # The name, then perhaps a colon and a variant.
    traits: Traits

    @property
    def path(self) -> str:
        """The operator's place under `torch`."""
        return self.key.partition(":")[0]

    @property
    def name(self) -> str:
        """The name in PyTorch's OpInfo database, if the operator is there."""
        return self.path.removeprefix("Tensor.")

    @property
    def is_layer(self) -> bool:
        return self.path.startswith("nn.") and self.path[3].isupper()
