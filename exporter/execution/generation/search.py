"""The loop that grows a batch of sequences, a token at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from exporter.artifact.entries import EntriesManifest
from exporter.artifact.sequences import Sequences
from exporter.errors import UsageError

from .choice import Chooser
from .prompts import prompt_of
from .settings import settings_of

_DEFAULT_NEW_TOKENS = 20


class Search:
    """One call of `generate`. Making it checks the arguments, and runs nothing.

    Attributes:
        tokens: The rows so far, with their prompts.
        end: The length at which the search stops, if the rows have not ended before.
    """

    def __init__(
        self, manifest: EntriesManifest, tensors: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> None:
        assert manifest.generation
        self.generation = manifest.generation
        self.settings = settings_of(*self._own_settings(self.generation.config, keywords))
        self.prompt = prompt_of(manifest, tensors, self.settings)
        self.tokens = self._first_tokens()
        self._given_ids = self.tokens
        if (source := self.prompt.source) is not None:
            width = np.shape(tensors["input_ids"])[1] if "input_ids" in source else 0
            self._given_ids = source.get("input_ids", self.tokens)[:, :width]
        length, room = self.tokens.shape[1], self.generation.max_length
        if length >= room:
            raise UsageError(
                f"the prompt has {length} tokens, and the generator was exported with max_length={room}, "
                "which leaves no room for another; shorten it, or export with a greater max_length"
            )
        self.end = self._last_length(length)
        if self.end <= length:
            raise UsageError(
                f"the prompt has {length} tokens, and max_length is {self.end}; pass max_new_tokens"
            )
        if self.end > room and (keywords.get("max_new_tokens") or keywords.get("max_length")):
            raise UsageError(
                f"the prompt's {length} tokens and {self.end - length} new ones are more than the "
                f"exported max_length={room}; ask for at most {room - length}, or export a greater one"
            )

    def _own_settings(
        self, config: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Takes what is particular to a kind of model, and gives the rest."""
        return config, keywords

    def _first_tokens(self) -> np.ndarray:
        return self.prompt.tokens

    def _last_length(self, length: int) -> int:
        settings, limit = self.settings, self.generation.position_limit
        if settings.max_new_tokens is not None:
            return length + settings.max_new_tokens
        return settings.max_length or min(length + _DEFAULT_NEW_TOKENS, limit or length + _DEFAULT_NEW_TOKENS)

    def _read_prompt(self, sequences: Sequences) -> np.ndarray:
        return sequences.append(self.tokens, self.prompt.mask)

    def steps(self, start: Callable[[int], Sequences]) -> Iterator[np.ndarray]:
        """Each step's token of each row. A row that has ended gets the padding token."""
        settings, sequences = self.settings, start(len(self.tokens))
        if self.prompt.source is not None:
            sequences.encode(self.prompt.source)
        logits = self._read_prompt(sequences)
        mask = self.prompt.mask if self.prompt.source is None else np.ones_like(self.tokens)
        chooser, active = Chooser(settings, mask, self._given_ids, self.end), np.ones(len(self.tokens), bool)
        while True:
            chosen = np.where(active, chooser.choose(logits, self.tokens), settings.padding or 0)
            self.tokens = np.concatenate([self.tokens, chosen[:, None]], 1)
            active &= ~np.isin(chosen, settings.eos_token_id)
            yield chosen
            if not active.any() or self.tokens.shape[1] == self.end:
                return
            if self.tokens.shape[1] == self.generation.max_length:
                raise UsageError(
                    f"a sequence has not ended at the generator's max_length={self.generation.max_length}; "
                    "pass max_new_tokens, or export with a greater max_length"
                )
            # A row that has ended is fed its last real token, since padding may be outside the vocabulary.
            fed = np.where(active, chosen, self.prompt.tokens[:, -1])
            logits = sequences.append(fed[:, None], active=active)

    def result(self) -> np.ndarray:
        return self.tokens
