"""Expectations files, in TOML."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conformance._support.stored import check_keys, read_toml
from conformance.results import Verdict
from exporter.errors import UsageError

from .entries import Expectation, Expectations

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("known_faults.toml")
_TESTS = ("min", "max", "not", "any")


def load_expectations(paths: Iterable[Path] = (), shipped: bool = True) -> Expectations:
    """The entries of these files, then the known faults of the built-in runtimes."""
    entries = []
    for path in [*map(Path, paths), *[SHIPPED] * shipped]:
        document = read_toml(path, FORMAT_VERSION)
        check_keys(document, ("version", "expect"), str(path))
        tables = document.get("expect", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError(f"{path}: write each entry under [[expect]]")
        entries += [_entry(table, path, number) for number, table in enumerate(tables, 1)]
    return Expectations(tuple(entries))


def _entry(table: Mapping[str, Any], path: Path, number: int) -> Expectation:
    place = f"{path}, entry {number}"
    check_keys(table, ("operator", "when", "verdict", "reason", "reproducer"), place)
    verdicts = _strings(table, "verdict", place)
    allowed = [verdict.value for verdict in Verdict if verdict is not Verdict.PASS]
    for verdict in verdicts:
        if verdict not in allowed:
            raise UsageError(f"{place}: the verdict {verdict!r} is not one of {', '.join(allowed)}")
    when = table.get("when", {})
    if not isinstance(when, dict):
        raise UsageError(f'{place}: `when` must be a table, such as {{ dtype = "float16" }}')
    for name, condition in when.items():
        _check_condition(condition, f"{place}, when.{name}")
    reason, reproducer = table.get("reason"), table.get("reproducer", "")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"{place}: `reason` must say what the fault is")
    if not isinstance(reproducer, str):
        raise UsageError(f"{place}: `reproducer` must be a string")
    operators = _strings(table, "operator", place)
    return Expectation(
        operators, verdicts, reason, when, reproducer, f"{path.name} #{number}", path == SHIPPED
    )


def _strings(table: Mapping[str, Any], key: str, place: str) -> tuple[str, ...]:
    values: list[Any] = table[key] if isinstance(table.get(key), list) else [table.get(key)]
    if not values or not all(isinstance(value, str) and value for value in values):
        raise UsageError(f"{place}: `{key}` must be a string or a list of strings")
    return tuple(values)


def _check_condition(condition: Any, place: str) -> None:
    if isinstance(condition, list):
        for alternative in condition:
            _check_condition(alternative, place)
    elif isinstance(condition, dict):
        check_keys(condition, _TESTS, place)
        for name, operand in condition.items():
            if name in ("min", "max") and not isinstance(operand, (int, float)):
                raise UsageError(f"{place}: `{name}` must be a number")
            _check_condition(operand, place)
    elif not isinstance(condition, (str, int, float)):
        raise UsageError(f"{place}: a condition cannot be a {type(condition).__name__}")
