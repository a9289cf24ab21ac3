"""Prompts that show whether a generator treats its cache, its chunks and padding as the model does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exporter.artifact.generation import Generation
from exporter.artifact.sequences import Sequences, padded_source
from exporter.frontend.tensors import to_array

from .caches import sliding_windows

_LONGEST_FILLED = 512


@dataclass(frozen=True)
class Probe:
    """Keywords of the model's `generate`, and how many steps to take from them."""

    name: str
    inputs: dict[str, Tensor]
    steps: int

    def logits(
        self, start: Callable[[int], Sequences], fed: Tensor, source_length: int
    ) -> Iterator[np.ndarray]:
        """Each step's logits on a generator's caches, which get the tokens `fed`."""
        arrays = {name: to_array(tensor) for name, tensor in self.inputs.items()}
        sequences = start(len(fed))
        if (tokens := arrays.pop("decoder_input_ids", None)) is None:
            yield sequences.append(arrays["input_ids"], arrays["attention_mask"])
        else:
            sequences.encode(padded_source(arrays, source_length) if "input_ids" in arrays else arrays)
            yield sequences.append(tokens)
        for step in range(self.steps - 1):
            yield sequences.append(to_array(fed[:, step, None]))


def probes(
    model: Any,
    generation: Generation,
    source: Mapping[str, Tensor] | None,
    steps: int,
    seed: int,
    fills: bool,
) -> list[Probe]:
    """`source` has the encoder's inputs at their exported sizes. With `fills`, one probe fills the cache."""
    room = min(generation.max_length, generation.position_limit or generation.max_length)
    steps = max(min(steps, room // 2), 1)
    longest, random = room - steps, torch.Generator().manual_seed(seed % 2**63)
    shapes = {"a short prompt": (1, 1), "a padded batch": (3, min(2 * generation.chunk + 3, longest))}
    # Some models leave it to their cache to forget what is outside the window, which a fixed cache does not.
    if windows := [window for window in sliding_windows(model.config) if window < room]:
        shapes["a prompt beyond the window"] = (1, min(max(windows) + 1, longest))
    if fills:
        shapes["a long prompt"] = (1, min(longest, _LONGEST_FILLED))
    found = []
    for name, (rows, length) in shapes.items():
        tokens = _tokens(model, rows, length, random)
        # The last row keeps one token, so that padding also reaches the calls after the first.
        pads = torch.tensor([0, length // 3, length - 1][:rows])
        if source is None:
            inputs = {"input_ids": tokens, "attention_mask": (torch.arange(length) >= pads[:, None]).long()}
        else:
            tokens[:, 0] = tokens[0, 0].item()
            inputs = _source_like(model, source, rows, name == "a long prompt", random)
            inputs["decoder_input_ids"] = tokens
        found.append(Probe(name, {key: tensor.to(model.device) for key, tensor in inputs.items()}, steps))
    return found


def _tokens(model: Any, rows: int, length: int, random: torch.Generator) -> Tensor:
    """From the middle of the vocabulary, since its ends hold the special tokens."""
    size = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(size // 8, max(size // 2, size // 8 + 1), (rows, length), generator=random)


def _source_like(
    model: Any, source: Mapping[str, Tensor], rows: int, is_full: bool, random: torch.Generator
) -> dict[str, Tensor]:
    name, example = next(iter(source.items()))
    if name != "input_ids":
        values = torch.randn(rows, *example.shape[1:], generator=random).to(example.dtype)
        return {key: tensor[:1].repeat_interleave(rows, 0) for key, tensor in source.items()} | {name: values}
    length = example.shape[1] if is_full else min(example.shape[1], 7)
    lengths = torch.tensor([length, (length + 1) // 2, 1][:rows])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {name: _tokens(model, rows, length, random), "attention_mask": mask}
