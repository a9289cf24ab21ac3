"""Gives the entries of a saved state dict the names that they have in the model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import pretrained
from .pretrained import Entries

# What torch.compile, DataParallel, FSDP and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class Renamed:
    """A state dict under the model's names. An entry that the model has no place for keeps its name."""

    state: dict[str, Any]
    used: frozenset[str]  # The saved names of the entries that have a place.
    fitting: int  # How many of the model's tensors are there, in the right shape.
    found: int  # How many are there, in any shape.


class ModelNames:
    def __init__(self, model: torch.nn.Module, is_pretrained: bool) -> None:
        """`is_pretrained` marks a file from `save_pretrained`, which may convert without renaming."""
        self.own = model.state_dict(keep_vars=True)
        self._is_pretrained = is_pretrained
        self._ties = pretrained.declared_ties(model)
        # Old BatchNorm layers had no counter, and a file without one loads.
        self._counted = [name for name in self.own if not name.endswith("num_batches_tracked")]
        self.size = len({self._identity(name) for name in self._counted})
        # A wrapper without weights of its own also takes the state dict of the module inside it.
        self._cores = [""]
        for name, _ in model.named_modules():
            if name and self.own and all(own.startswith(f"{name}.") for own in self.own):
                self._cores.append(f"{name}.")
        self._bare: dict[str, list[str]] = {}
        for name in self.own:
            self._bare.setdefault(_WRAPPERS.sub("", name), []).append(name)
        self._known = {
            _WRAPPERS.sub("", name.removeprefix(core)) for core in self._cores for name in self.own
        }
        self._pretrained: list[tuple[str, Any]] = []
        for prefix, part in pretrained.pretrained_parts(model):
            if not any(prefix.startswith(outer) for outer, _ in self._pretrained):
                self._pretrained.append((prefix, part))

    def knows(self, name: str) -> bool:
        return _WRAPPERS.sub("", name) in self._known

    def rename(self, saved: Mapping[str, Any]) -> Renamed:
        """The reading of the saved names that fits the model best."""
        readings = []
        # An optimizer's state is hundreds of small tables without a dotted name, and converting is slow.
        may_convert = self._pretrained and any("." in name for name in saved)
        for core in self._cores:
            entries = {core + name: (value, [name]) for name, value in saved.items()}
            reading = self._judged(self._unwrapped(entries))
            if may_convert and (self._is_pretrained or reading.fitting < self.size):
                readings.append(self._judged(self._unwrapped(self._converted(entries))))
            readings.append(reading)
        return max(readings, key=lambda reading: (reading.fitting, reading.found))

    def _converted(self, entries: Entries) -> Entries:
        for prefix, part in self._pretrained:
            inside = {name.removeprefix(prefix): entries[name] for name in entries if name.startswith(prefix)}
            entries = {name: entry for name, entry in entries.items() if not name.startswith(prefix)}
            values = {name: value for name, (value, _) in inside.items()}
            for name, (value, sources) in pretrained.converted(part, values).items():
                entries[prefix + name] = value, [saved for source in sources for saved in inside[source][1]]
        return entries

    def _unwrapped(self, entries: Entries) -> Entries:
        result = {name: entry for name, entry in entries.items() if name in self.own}
        for name, entry in entries.items():
            if name not in self.own:
                places = self._bare.get(_WRAPPERS.sub("", name), [])
                result[places[0] if len(places) == 1 and places[0] not in result else name] = entry
        return result

    def _judged(self, entries: Entries) -> Renamed:
        state = {name: value for name, (value, _) in entries.items()}
        used = frozenset(saved for name in entries if name in self.own for saved in entries[name][1])
        found = [name for name in self._counted if name in state]
        fitting = [name for name in found if _fits(state[name], self.own[name])]
        return Renamed(state, used, *(len(set(map(self._identity, names))) for names in (fitting, found)))

    def _identity(self, name: str) -> object:
        """Equal for the names of a tied weight."""
        value = self.own.get(self._ties.get(name, name), self.own[name])
        return id(value) if isinstance(value, torch.Tensor) else name


def _fits(saved: object, own: object) -> bool:
    if not isinstance(own, torch.Tensor) or torch.nn.parameter.is_lazy(own):
        return True
    return isinstance(saved, torch.Tensor) and saved.shape == own.shape
