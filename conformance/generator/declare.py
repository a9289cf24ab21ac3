"""How an operator is declared."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .draft import Draft
from .traits import OperatorSpec, Traits
from .values import Value

# Given the first operand, a rule draws the rest. It returns the call's arguments (a dict at the end holds
# keywords; for a layer they are the constructor's), or else a whole expression.
Rule = Callable[[Draft, Value], tuple[Any, ...] | str]


@dataclass(frozen=True)
class Operator(OperatorSpec):
    rule: Rule | None
    options: Mapping[str, Sequence[Any]]  # Keywords, each left out or given one of these values.


OPERATORS: dict[str, Operator] = {}


class Family:
    """Calling it declares operators that share its traits."""

    def __init__(self, family: str, **traits: Any) -> None:
        self.traits = Traits(family, **traits)

    def where(self, **traits: Any) -> Family:
        changed = dataclasses.replace(self.traits, **traits)
        return Family(**vars(changed))

    def __call__(self, keys: str, rule: Rule | None = None, /, **options: Sequence[Any]) -> None:
        """`keys` holds one or more names under `torch`, with F for nn.functional."""
        for key in keys.split():
            key = f"nn.functional.{key[2:]}" if key.startswith("F.") else key
            if key in OPERATORS:
                raise ValueError(f"{key} is declared twice")
            OPERATORS[key] = Operator(key, self.traits, rule, options)

    def rule(self, keys: str, /, **options: Sequence[Any]) -> Callable[[Rule], Rule]:
        """The same, as a decorator."""

        def declare(rule: Rule) -> Rule:
            self(keys, rule, **options)
            return rule

        return declare
