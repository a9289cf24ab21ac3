"""The kind of table that holds the built-in rules, decompositions and stand-in kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


class OperatorTable(dict[Hashable, Entry]):
    """One entry for each operator. Fill it with `register`, so that no entry silently replaces another."""

    def __init__(self, kind: str, *parts: Mapping[Hashable, Entry]) -> None:
        """`kind` names an entry in errors. The table starts with the entries of all the `parts`."""
        super().__init__()
        self._kind = kind
        for part in parts:
            for op, entry in part.items():
                self.register([op], entry)

    def register(self, ops: Iterable[Hashable], entry: Entry) -> None:
        for op in ops:
            if op in self:
                raise ValueError(f"{op} already has a {self._kind}")
            self[op] = entry
