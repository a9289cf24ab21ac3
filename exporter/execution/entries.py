"""Several entry functions on one runtime, with one set of weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from exporter.artifact.entries import EntriesArtifact
from exporter.runtimes.base import Executable
from exporter.runtimes.weight_store import WeightStore

from .compiled import CompiledProgram
from .state import State


class CompiledEntries:
    """The methods of one module on a runtime. `EntriesProgram.compile` makes one.

    `run["encode"]` is a `CompiledProgram`, which is called as that method was. What one entry updates, the
    next call of any entry sees.

    Attributes:
        manifest: The program's manifest.
        state: The weights of all the entries by name, which can be read and set.
        notes: The runtime's remarks on this compilation, one line each.
        precision: The half type that the runtime's options make it compute float32 in, or None.
    """

    def __init__(self, artifact: EntriesArtifact, executables: Mapping[str, Executable]) -> None:
        self.manifest = manifest = artifact.manifest
        first, values = next(iter(executables.values())), artifact.starting_values()
        self.notes = tuple(dict.fromkeys(note for each in executables.values() for note in each.notes))
        self.precision = first.precision
        self._start = {name: values[name] for name in manifest.state}
        self._weights = WeightStore(manifest.weights, values, first, manifest.state)
        self.state = State(self._weights)
        self._entries = {
            name: CompiledProgram(artifact.entry(name), executable, self._weights, self.state)
            for name, executable in executables.items()
        }

    def __getitem__(self, name: str) -> CompiledProgram:
        """Raises UsageError for an unknown name."""
        self.manifest.entry(name)
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def reset(self) -> None:
        """Gives all that the entries update its value at export."""
        self._weights.reset(self._start)
