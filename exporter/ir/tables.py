"""Sets and tables that are keyed by the names of operations, and refuse a misspelt or repeated name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from .errors import IRError
from .graph import require_op_names

Entry = TypeVar("Entry")


def op_names(*names: str) -> frozenset[str]:
    """A set of names, each of which is checked to be an operation's."""
    require_op_names(names)
    return frozenset(names)


class OpTable(dict[str, Entry]):
    """One entry for each of some operations. `@table("add", "sub")` registers a function for both."""

    def __init__(self, *parts: Mapping[str, Entry], **entries: Entry) -> None:
        self.update(*parts, **entries)

    def __setitem__(self, name: str, entry: Entry) -> None:
        require_op_names([name])
        if name in self:
            raise IRError(f"the table already has an entry for the operation {name!r}")
        super().__setitem__(name, entry)

    def update(self, *parts: Mapping[str, Entry], **entries: Entry) -> None:  # type: ignore[override]
        for part in (*parts, entries):
            for name, entry in part.items():
                self[name] = entry

    def __call__(self, *names: str) -> Callable[[Entry], Entry]:
        def register(entry: Entry) -> Entry:
            for name in names:
                self[name] = entry
            return entry

        return register
