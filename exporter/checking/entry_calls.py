"""A series of calls on the entries of one module, made alike on the eager module and on the program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from exporter.artifact.entries import EntriesManifest
from exporter.artifact.manifest import Manifest, Role
from exporter.errors import UsageError
from exporter.frontend.methods import Method
from exporter.frontend.sandbox import Copier
from exporter.frontend.structure import split_call

from .calls import Arithmetic, Calls, Key, Observed, Tensors
from .further_calls import FurtherCalls

# In a series, this name stands for `reset()`.
RESET = "reset()"
EntryCalls: TypeAlias = Sequence[tuple[str, Any]]


def series_of(manifest: EntriesManifest, given: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> EntryCalls:
    """A dict of examples is gone through twice, so that each entry also meets the state of the others."""
    try:
        series = (
            [*given.items()] * 2 if isinstance(given, Mapping) else [(name, call) for name, call in given]
        )
    except (TypeError, ValueError):
        series = []
    if not series or not all(isinstance(name, str) for name, _ in series):
        raise UsageError("give the entries' inputs as a dict by name, or as a list of (name, inputs)")
    for name, _ in series:
        if name != RESET:
            manifest.entry(name)
    return series


def as_one_function(manifest: EntriesManifest) -> Manifest:
    """The arguments and results of all the entries, for the questions that are about dtypes."""
    entries = list(manifest.entries.values())
    inputs = tuple(spec for entry in entries for spec in entry.inputs)
    outputs = tuple(spec for entry in entries for spec in entry.outputs)
    rounds = any(entry.rounds_to_levels for entry in entries)
    return dataclasses.replace(entries[0], inputs=inputs, outputs=outputs, rounds_to_levels=rounds)


class SeriesCalls(Calls):
    """`methods` has the eager counterpart of each entry. A row's name starts with its entry's."""

    def __init__(
        self,
        methods: Mapping[str, Method],
        manifest: EntriesManifest,
        series: EntryCalls,
        key: torch.Tensor | None,
    ) -> None:
        super().__init__(next(iter(methods.values())), as_one_function(manifest), [], 0, key)
        self._methods, self._manifest = methods, manifest
        self._names = [name for name, _ in series]
        self.add_calls(
            [{} if name == RESET else self._entry(name, [split_call(x)]).inputs[0] for name, x in series]
        )

    def _entry(self, name: str, calls: Sequence[tuple[Any, Mapping[str, Any]]] = ()) -> Calls:
        return Calls(self._methods[name], self._manifest.entries[name], calls)

    def explore(self) -> list[str]:
        """Adds each entry's calls at other sizes and on other branches, and gives the notes on them."""
        notes = []
        for name in [name for name in dict.fromkeys(self._names) if name != RESET]:
            calls = self._entry(name)
            calls.add_calls([x for each, x in zip(self._names, self.inputs, strict=True) if each == name])
            further = FurtherCalls(calls)
            self.add_calls(further.inputs)
            self._names += [name] * len(further.inputs)
            notes += [f"{name}: {note}" for note in further.notes]
        return notes

    def roots(self) -> tuple[object, ...]:
        return tuple(self._methods.values())

    def manifest_of(self, index: int) -> Manifest:
        return self._manifest.entries.get(self._names[index], self.manifest)

    def _draws_before(self, index: int) -> int:
        names = self._names[:index]
        since_reset = names[len(names) - names[::-1].index(RESET) :] if RESET in names else names
        return sum(self._entry(name).draws for name in since_reset)

    def step(self, index: int, copier: Copier, arithmetic: Arithmetic, before: Tensors) -> Observed:
        if (name := self._names[index]) == RESET:
            self._reset(before)
            return Observed()
        calls = self._entry(name)
        calls.add_calls([self.inputs[index]])
        if self._key is not None:
            calls.draw_from(self._key, self._draws_before(index))
        # What this entry changes shows against the state that the calls before it have left.
        now = {key: x.clone() for key, x in self.own_state().items() if key in self._manifest.state}
        observed = calls.step(0, copier, arithmetic, {**before, **now})
        observed.tensors = {_in_series(key, name, index): x for key, x in observed.tensors.items()}
        return observed

    def _reset(self, start: Tensors) -> None:
        """Each tensor gets new memory, since an entry may have left a caller's tensor in its place."""
        for place in self.state_places():
            if place.name in self._manifest.state:
                fresh = start[place.name].to(place.original.dtype, copy=True)
                if place.role is Role.PARAMETER:
                    place.original.data = fresh
                else:
                    place.container[place.key] = fresh

    def run_program(self, compiled: Any, manifest: Any) -> Iterator[dict[Key, torch.Tensor]]:
        for index, name in enumerate(self._names):
            if name == RESET:
                compiled.reset()
                yield {}
                continue
            calls = self._entry(name)
            calls.add_calls([self.inputs[index]])
            (results,) = calls.run_program(compiled[name], calls.manifest)
            yield {_in_series(key, name, index): tensor for key, tensor in results.items()}


def _in_series(key: Key, entry: str, index: int) -> Key:
    return Key(index, key.role, f"{entry}: {key.name}" if key.role is Role.OUTPUT else key.name)
