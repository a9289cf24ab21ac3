"""An expectation, and how it matches a result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from conformance._support.plain import through_json, to_plain
from conformance.results import Result

SCOPE = ("suite", "target", "runtime")
# These facts exist only for a failed case, so they play no part in steering or in spotting a fixed fault.
OUTCOME = ("detail", "blame")


@dataclass(frozen=True)
class Expectation:
    operators: tuple[str, ...]  # Patterns; any one may match.
    verdicts: tuple[str, ...]
    reason: str
    when: Mapping[str, Any] = field(default_factory=dict)
    reproducer: str = ""
    origin: str = ""  # The file's name and the entry's number.
    shipped: bool = False
    # Patterns for the target's operators. With these, `when` is about one of those, and not a torch call.
    target_operators: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """An entry about PyTorch's operators has no key for the target's."""
        data = through_json(to_plain(self))
        return {key: value for key, value in data.items() if value or key != "target_operators"}

    @property
    def is_blanket(self) -> bool:
        """Whether the entry covers every case, so that a pass does not show that the fault is fixed."""
        return "*" in (self.target_operators or self.operators) and self.when.keys() <= {*SCOPE, *OUTCOME}

    def covers(self, facts: Mapping[str, Any]) -> bool:
        """Whether the operator and the conditions fit one row of facts. A missing fact fits nothing."""
        key = "target_operator" if self.target_operators else "operator"
        return holds(list(self.target_operators or self.operators), facts.get(key)) and all(
            name in facts and holds(condition, facts[name])
            for name, condition in self.when.items()
            if name not in OUTCOME
        )

    def is_about(self, scope: Mapping[str, str]) -> bool:
        return all(holds(self.when[name], scope[name]) for name in SCOPE if name in self.when)

    def in_scope(self, result: Result) -> bool:
        return self.is_about({name: getattr(result, name) for name in SCOPE})

    def names_any(self, operators: Sequence[str]) -> bool:
        return any(holds(list(self.operators), name) for name in operators or ("",))

    def applies_to(self, result: Result) -> bool:
        """Whether the result is of a case that this entry speaks of, whatever its verdict."""
        if not self.target_operators:
            return self.in_scope(result) and any(self.covers(row) for row in _rows(result))
        return (
            self.in_scope(result)
            and self.names_any(result.operators)
            and any(self.covers(row) for row in _target_rows(result))
        )

    def explains(self, result: Result) -> bool:
        return (
            result.verdict in self.verdicts
            and all(holds(self.when[name], getattr(result, name)) for name in OUTCOME if name in self.when)
            and self.applies_to(result)
        )


@dataclass(frozen=True)
class Expectations:
    entries: tuple[Expectation, ...] = ()

    def covers(self, facts: Mapping[str, Any]) -> bool:
        # Steering around a blanket entry would leave nothing to generate.
        return any(entry.covers(facts) and not entry.is_blanket for entry in self.entries)

    @property
    def about_target_operators(self) -> list[Expectation]:
        return [entry for entry in self.entries if entry.target_operators and not entry.is_blanket]

    def explaining(self, result: Result) -> Expectation | None:
        return next((entry for entry in self.entries if entry.explains(result)), None)


def holds(condition: object, value: object) -> bool:
    """A condition is a value or pattern, a list of alternatives, or a table of min, max, not and any."""
    if isinstance(condition, list):
        return any(holds(alternative, value) for alternative in condition)
    if isinstance(condition, Mapping):
        return all(_test(name, operand, value) for name, operand in condition.items())
    if isinstance(value, (list, tuple)):
        return bool(value) and all(holds(condition, element) for element in value)
    if isinstance(condition, str):
        return isinstance(value, str) and (value == condition or fnmatchcase(value, condition))
    return bool(value == condition)


def _test(name: str, operand: Any, value: object) -> bool:
    if name == "not":
        return not holds(operand, value)
    elements = value if isinstance(value, (list, tuple)) else [value]
    if name == "any":
        return any(holds(operand, element) for element in elements)
    bound = float(operand) if isinstance(operand, str) else operand  # A report stores infinity as text.
    return bool(elements) and all(
        isinstance(element, (int, float)) and (element >= bound if name == "min" else element <= bound)
        for element in elements
    )


def _rows(result: Result) -> Iterator[dict[str, Any]]:
    common = {name: getattr(result, name) for name in (*SCOPE, "case", "mode")}
    for row in result.facts:
        yield {"operator": "", "dtype": result.dtype, **row, **common}
    described = {row.get("operator") for row in result.facts}
    for operator in result.operators or ("",):
        if operator not in described:
            yield {"operator": operator, "dtype": result.dtype, **common}


def _target_rows(result: Result) -> Iterator[dict[str, Any]]:
    """A failure has a row for each operator of its reduced module. A pass knows only the names."""
    common = {name: getattr(result, name) for name in (*SCOPE, "case", "mode")}
    for row in (*result.target_facts, *({"target_operator": name} for name in result.ran)):
        yield {**common, **row}  # An attribute such as Pad's `mode` takes the name.
