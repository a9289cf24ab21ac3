"""A compiled generator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from exporter.artifact import storage
from exporter.artifact.entries import EntriesArtifact
from exporter.artifact.manifest import Role, TensorSpec
from exporter.artifact.sequences import EntryCall, Sequences
from exporter.errors import UsageError
from exporter.execution import libraries
from exporter.execution.entries import CompiledEntries
from exporter.execution.libraries import Tensor
from exporter.runtimes.base import Executable
from exporter.runtimes.session import Session, prepare_call

from .prompts import input_names
from .search import Search
from .whisper import search_for

_TOKENS = TensorSpec("tokens", Role.OUTPUT, "int64", ())


class Streamer(Protocol):
    """As in transformers: `put` gets the prompt, and then each step's tokens."""

    def put(self, tokens: Any, /) -> None: ...

    def end(self) -> None: ...


class Generator(CompiledEntries):
    """A model that generates, on a runtime. `EntriesProgram.compile` makes one.

    Each generation has a cache of its own, so threads may share a generator. The entries `encode`, `prefill`
    and `decode` can be called too, on one further cache, which `reset` empties.
    """

    def __init__(self, artifact: EntriesArtifact, executables: Mapping[str, Executable]) -> None:
        super().__init__(artifact, executables)
        self._loaded = {name: (artifact.entry(name), executable) for name, executable in executables.items()}

    def generate(
        self, inputs: Tensor | None = None, *, streamer: Streamer | None = None, **keywords: Any
    ) -> Any:
        """The tokens that the model's own `generate` gives for the same keywords.

        They are a torch tensor if an input is one, and otherwise a NumPy array.

        Args:
            inputs: The model's main input, which may also be given by its name, such as `input_ids`.
            streamer: An object with `put` and `end`, such as transformers' `TextStreamer`.
            keywords: Further inputs, such as `attention_mask`, and settings, such as `max_new_tokens`.

        Raises:
            UsageError: A setting is not implemented, or the sequence does not fit the exported `max_length`.
            InvalidValue: A token or a position is out of the model's range.
        """
        search, library = self._search(inputs, keywords)
        for count, tokens in enumerate(search.steps(self.sequences)):
            if streamer is not None:
                for part in [search.tokens[:, :-1]] * (not count) + [tokens]:
                    streamer.put(library.from_session(_TOKENS, part.copy()))
        if streamer is not None:
            streamer.end()
        return library.from_session(_TOKENS, np.ascontiguousarray(search.result()))

    def stream(self, inputs: Tensor | None = None, **keywords: Any) -> Iterator[Any]:
        """As `generate`, but gives each step's new tokens, one for each row, as soon as they are chosen."""
        search, library = self._search(inputs, keywords)
        return (library.from_session(_TOKENS, tokens.copy()) for tokens in search.steps(self.sequences))

    def sequences(self, rows: int) -> Sequences:
        """Empty caches for a batch, for a search of your own: `append(tokens)` gives the next logits."""
        assert self.manifest.generation
        return Sequences(self.manifest.generation, rows, self._new_cache)

    def _search(self, inputs: Tensor | None, keywords: dict[str, Any]) -> tuple[Search, libraries.Library]:
        names = input_names(self.manifest)
        tensors = {name: value for name in names if (value := keywords.pop(name, None)) is not None}
        if inputs is not None and tensors.setdefault(names[0], inputs) is not inputs:
            raise UsageError(f"{names[0]} is given both by position and by name")
        if (config := keywords.pop("generation_config", None)) is not None:
            keywords = {**_settings_in(config), **keywords}
        library = libraries.common_library(filter(libraries.is_tensor, tensors.values()))
        return search_for(self.manifest, tensors, keywords), library or libraries.NUMPY

    def _new_cache(self) -> EntryCall:
        weights = self._weights.with_own_state(self._start)
        sessions = {name: Session(*loaded, weights) for name, loaded in self._loaded.items()}

        def call(entry: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
            session = sessions[entry]
            results = session.run(prepare_call(session.signature, inputs))
            outputs = session.signature.with_role(Role.OUTPUT)
            return storage.to_numpy(outputs[0], results[outputs[0].name]) if outputs else None

        return call


def _settings_in(config: Any) -> dict[str, Any]:
    """What a dict, or a `GenerationConfig` of transformers, sets."""
    values = config if isinstance(config, Mapping) else config.to_diff_dict()
    return {
        name: value for name, value in values.items() if name[0] != "_" and name != "transformers_version"
    }
