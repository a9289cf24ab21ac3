"""A batch of sequences that grow in a generator's caches. A batch runs in groups of the exported size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from .generation import ENCODE, Generation

# Calls an entry on one group's cache. Gives the logits, if the entry has any.
EntryCall: TypeAlias = Callable[[str, Mapping[str, np.ndarray]], np.ndarray | None]


class Sequences:
    def __init__(self, generation: Generation, rows: int, new_cache: Callable[[], EntryCall]) -> None:
        self._generation, self._rows, size = generation, rows, generation.batch_size
        # The last row is repeated to fill the last group.
        self._groups = [
            (np.minimum(np.arange(start, start + size), rows - 1), new_cache())
            for start in range(0, rows, size)
        ]
        self._logits: dict[int, np.ndarray] = {}
        self.length = 0

    def encode(self, inputs: Mapping[str, np.ndarray]) -> None:
        for rows, call in self._groups:
            call(ENCODE, {name: array[rows] for name, array in inputs.items()})

    def append(
        self, tokens: np.ndarray, mask: np.ndarray | None = None, active: np.ndarray | None = None
    ) -> np.ndarray:
        """The logits of each row's next token. A group without an `active` row keeps its last logits."""
        mask = np.ones_like(tokens) if mask is None else mask
        for place, (rows, call) in enumerate(self._groups):
            if active is None or active[rows].any():
                for entry, inputs in self._generation.calls(tokens[rows], mask[rows], self.length):
                    logits = call(entry, inputs)
                    assert logits is not None
                    self._logits[place] = logits
        self.length += tokens.shape[1]
        return np.concatenate(list(self._logits.values()))[: self._rows]


def padded_source(inputs: Mapping[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    """A text encoder's inputs at its fixed length. The further tokens repeat the last, and are masked."""
    widths = ((0, 0), (0, length - inputs["input_ids"].shape[1]))
    return {
        "input_ids": np.pad(inputs["input_ids"], widths, "edge"),
        "attention_mask": np.pad(inputs["attention_mask"], widths),
    }
