"""The format of an expectations file, its reader and its writer."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomlkit
from msgspec import Meta

from conformance.results import Verdict
from exporter._support.stored import convert, read_stored, write_whole
from exporter._support.text import decode_text
from exporter.errors import UsageError

from .entries import Expectation, Expectations

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("known_faults.toml")
_VERDICTS = [verdict.value for verdict in Verdict if verdict is not Verdict.PASS]
_Word = Annotated[str, Meta(min_length=1)]
_Words = Annotated[
    _Word | Annotated[tuple[_Word, ...], Meta(min_length=1)],
    Meta(description="a string or a list of strings"),
]
_Bound = Annotated[float, Meta(description="a number")]
_When = Annotated[dict[str, Any], Meta(description='a table, such as { dtype = "float16" }')]


class _Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    operator: _Words | None = None
    target_operator: _Words | None = None
    when: _When = {}
    verdict: _Words
    reason: Annotated[str, Meta(pattern=r"\S", description="a string that says what the fault is")]
    reproducer: Annotated[str, Meta(description="a string")] = ""

    def __post_init__(self) -> None:
        if self.operator is None and self.target_operator is None:
            raise ValueError("the key `operator` or `target_operator` is missing")
        for verdict in _as_tuple(self.verdict):
            if verdict not in _VERDICTS:
                raise ValueError(f"the verdict {verdict!r} is not one of {', '.join(_VERDICTS)}")


class _Tests(msgspec.Struct, forbid_unknown_fields=True):
    """A condition that is a table. The operands of `not` and `any` are conditions."""

    min: _Bound | None = None
    max: _Bound | None = None
    not_: object = msgspec.field(default=None, name="not")
    any: object = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    expect: Annotated[
        tuple[Annotated[_Entry, Meta(title="entry")], ...],
        Meta(description="a list of tables: write each entry under [[expect]]"),
    ] = ()


def load_expectations(paths: Iterable[Path] = (), shipped: bool = True) -> Expectations:
    """The entries of these files, then the known faults of the built-in runtimes."""
    entries = []
    for path in [*map(Path, paths), *[SHIPPED] * shipped]:
        stored = read_stored(path, _File, "TOML", FORMAT_VERSION)
        entries += [_expectation(entry, path, number) for number, entry in enumerate(stored.expect, 1)]
    return Expectations(tuple(entries))


def _expectation(entry: _Entry, path: Path, number: int) -> Expectation:
    for name, condition in entry.when.items():
        _check_condition(condition, f"{path}, entry {number}, when.{name}")
    operators, verdicts = _as_tuple(entry.operator or "*"), _as_tuple(entry.verdict)
    origin = f"{path.name} #{number}"
    on_target = _as_tuple(entry.target_operator or ())
    return Expectation(
        operators, verdicts, entry.reason, entry.when, entry.reproducer, origin, path == SHIPPED, on_target
    )


def add_expectations(path: Path, entries: Iterable[Expectation]) -> int:
    """Appends the entries that the file lacks, and says how many. The file's own text stays as it is."""
    known = load_expectations([path], shipped=False).entries if path.exists() else ()
    text = decode_text(path.read_bytes()) if path.exists() else f"version = {FORMAT_VERSION}\n"
    tables = {_identity(entry): _table(entry) for entry in entries}
    added = [table for identity, table in tables.items() if identity not in map(_identity, known)]
    whole = "\n".join([text, *(f"[[expect]]\n{table}" for table in added)])
    try:
        tomllib.loads(whole)
    except tomllib.TOMLDecodeError:
        raise UsageError(f"cannot add to {path}: write each of its entries under [[expect]]") from None
    write_whole(path, whole)
    return len(added)


def _identity(entry: Expectation) -> str:
    return json.dumps([entry.operators, entry.target_operators, entry.verdicts, entry.when], sort_keys=True)


def _table(entry: Expectation) -> str:
    table = tomlkit.table()
    names = (
        {"target_operator": entry.target_operators}
        if entry.target_operators
        else {"operator": entry.operators}
    )
    for key, words in (names | {"verdict": entry.verdicts}).items():
        table[key] = words[0] if len(words) == 1 else words
    table["when"] = tomlkit.inline_table()
    table["when"].update(entry.when)
    table["reason"] = entry.reason
    return table.as_string()


def _as_tuple(words: str | tuple[str, ...]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else words


def _check_condition(condition: object, place: str) -> None:
    """Conditions nest, and msgspec cannot declare a list that holds its own type."""
    if isinstance(condition, dict):
        convert(condition, _Tests, place)
        condition = list(condition.values())
    if isinstance(condition, list):
        for part in condition:
            _check_condition(part, place)
    elif not isinstance(condition, (str, int, float)):
        raise UsageError(f"{place}: a condition cannot be a {type(condition).__name__}")
