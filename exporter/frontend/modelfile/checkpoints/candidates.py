"""Finds the model's state dict in a checkpoint, under any keys and behind any prefix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from exporter._support.nesting import DEEPEST, TooDeep

from .names import ModelNames, Renamed
from .plain_pickles import Unread

TOP_LEVEL = "."  # The label of a state dict that is under no key and has no prefix.


@dataclass(frozen=True, eq=False)
class Table:
    """A mapping somewhere in a checkpoint, with the keys that lead to it."""

    keys: tuple[str, ...]
    entries: dict[str, Any]
    versions: Mapping[str, Any]  # The `_metadata` of a state dict, by module.
    module_type: str | None = None  # Set if the entries are those of a whole pickled module.


@dataclass(frozen=True, eq=False)
class Candidate:
    table: Table
    prefix: str
    renamed: Renamed

    @property
    def label(self) -> str:
        """What the user writes after the file's name and a colon."""
        return ".".join([*self.table.keys, self.prefix]).strip(".") or TOP_LEVEL

    @property
    def score(self) -> tuple[int, int]:
        return self.renamed.fitting, self.renamed.found

    @property
    def beside(self) -> list[str]:
        """The tensors in the same table that lack the prefix."""
        return [name for name in _tensor_names(self.table.entries) if not name.startswith(self.prefix)]


def find_candidates(content: object, names: ModelNames) -> list[Candidate]:
    """Each place that may hold the model's weights, the best first. Raises TooDeep."""
    candidates: dict[tuple[Table, frozenset[str]], Candidate] = {}
    for table in _tables(content):
        for prefix, entries in _by_prefix(table, names).items():
            candidate = Candidate(table, prefix, names.rename(entries))
            used = frozenset(prefix + name for name in candidate.renamed.used)
            # Of the prefixes that give the same tensors, the last and longest leaves the fewest extras.
            # Where none gives any, only a wrapper's prefix is known not to be part of the names.
            if used or not prefix or prefix.endswith(("module.", "_orig_mod.", "model.")):
                candidates[table, used] = candidate
    return sorted(
        candidates.values(),
        key=lambda candidate: (candidate.score, len(candidate.renamed.state)),
        reverse=True,
    )


def chosen_by(choice: str, candidates: list[Candidate]) -> list[Candidate]:
    """Those with this label, or else those whose label has it as a part."""
    choice = choice.strip(".") or TOP_LEVEL
    exact = [candidate for candidate in candidates if candidate.label == choice and candidate.renamed.used]
    return exact or [candidate for candidate in candidates if f".{choice}." in f".{candidate.label}."]


def _tensor_names(entries: Mapping[str, object]) -> list[str]:
    return [name for name, value in entries.items() if isinstance(value, torch.Tensor)]


def _by_prefix(table: Table, names: ModelNames) -> dict[str, dict[str, Any]]:
    """The entries behind each prefix that all tensors share, or that comes before a name of the model's."""

    def splits(name: str) -> Iterator[tuple[str, str]]:
        starts = [0, *(place + 1 for place, letter in enumerate(name) if letter == ".")]
        if len(starts) > DEEPEST:
            raise TooDeep
        return ((name[:start], name[start:]) for start in starts)

    # Settings and histories beside the weights are no part of a state dict.
    entries = {
        name: value
        for name, value in table.entries.items()
        if isinstance(value, torch.Tensor)
        or name.endswith("_extra_state")
        or any(names.knows(rest) for _, rest in splits(name))
    }
    prefixes = {prefix for name in entries for prefix, rest in splits(name) if names.knows(rest)}
    if of_tensors := [{prefix for prefix, _ in splits(name)} for name in _tensor_names(entries)]:
        prefixes |= set.intersection(*of_tensors)
    elif not table.keys and not names.own:
        prefixes.add("")
    groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in sorted(prefixes)}
    for name, value in entries.items():
        for prefix, rest in splits(name):
            if prefix in groups:
                groups[prefix][rest] = value
    return groups


def _tables(content: object) -> Iterator[Table]:
    """Breadth first. A container that several keys lead to is entered once, but is a table under each key."""
    level: list[tuple[tuple[str, ...], Any, bool]] = [((), content, False)]
    entered: set[int] = set()
    while level:
        below = []
        for keys, value, in_object in level:
            if len(keys) > DEEPEST:
                if in_object:
                    continue
                raise TooDeep
            if _is_module(value):
                yield Table(keys, dict(_module_state(value)), {}, value.type_name)
                continue
            is_new = id(value) not in entered
            entered.add(id(value))
            if isinstance(value, Unread):
                value, in_object = value.fields, True
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            entries = {str(key): item for key, item in items if isinstance(key, (str, int))}
            if isinstance(value, Mapping) and (is_new or not in_object):
                versions = getattr(value, "_metadata", None)
                yield Table(keys, entries, versions if isinstance(versions, Mapping) else {})
            below += [
                ((*keys, key), item, in_object)
                for key, item in entries.items()
                if is_new and isinstance(item, (Mapping, list, tuple, Unread))
            ]
        level = below


def _is_module(value: object) -> bool:
    parts = ("_parameters", "_buffers", "_modules")
    return isinstance(value, Unread) and all(isinstance(value.fields.get(part), Mapping) for part in parts)


def _module_state(root: Unread) -> Iterator[tuple[str, object]]:
    """Enough of a pickled module's state dict to see whether it rivals another."""
    pending, seen = [("", root)], {root}
    while pending:
        prefix, module = pending.pop()
        for part in ("_parameters", "_buffers"):
            for name, tensor in module.fields[part].items():
                if tensor is not None:
                    yield f"{prefix}{name}", tensor
        for name, child in module.fields["_modules"].items():
            if _is_module(child) and child not in seen:
                seen.add(child)
                pending.append((f"{prefix}{name}.", child))
