"""How a generator's entries are called: the manifest's key `generation`, and the calls that feed tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from .manifest import doc

ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
FEATURES_FILE = "preprocessor_config.json"
_POSITIVE = Meta(ge=1)


@dataclass(frozen=True)
class Generation:
    """The sizes that a generator was exported for, and the model's own settings."""

    max_length: Annotated[int, _POSITIVE, doc("The most tokens in a sequence, with its prompt and padding.")]
    batch_size: Annotated[int, _POSITIVE, doc("The rows of each call.")]
    chunk: Annotated[int, _POSITIVE, doc("The tokens that `prefill` takes. With 1, there is no `prefill`.")]
    padded_until: Annotated[
        int,
        doc("A chunk that ends within this many tokens may be padded on the right. With 0, none may be."),
    ]
    position_limit: Annotated[int | None, doc("The model's max_position_embeddings, if it has one.")] = None
    config: Annotated[dict[str, Any], doc("What the model's generation config sets.")] = field(
        default_factory=dict
    )
    keeps_decoder_prompt: Annotated[
        bool, doc("Whether decoder_input_ids are taken as they are, with no start token put before them.")
    ] = False
    languages: Annotated[
        dict[str, str] | None, doc("Only for Whisper, whose prompt names the language: each name's code.")
    ] = None

    def calls(
        self, tokens: np.ndarray, mask: np.ndarray, position: int
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """The entries and inputs that append the tokens to a cache which holds `position` of them."""
        start, count = 0, tokens.shape[1]
        while start < count:
            left = count - start
            may_pad = left > 1 and position + start + self.chunk <= self.padded_until
            width = self.chunk if left >= self.chunk or may_pad else 1
            length = min(width, left)
            inputs = {
                "input_ids": _columns(tokens, start, width, "edge"),
                "attention_mask": _columns(mask, start, width, "constant"),
            }
            if width > 1 and self.padded_until:
                inputs["length"] = np.array(length, np.int64)
            yield PREFILL if width > 1 else DECODE, inputs
            start += length


@dataclass(frozen=True)
class GeneratorParts:
    """What a generator's artifact holds beyond its entries."""

    generation: Generation
    files: Mapping[str, bytes]
    notices: tuple[str, ...]


def _columns(array: np.ndarray, start: int, width: int, padding: Any) -> np.ndarray:
    part = array[:, start : start + width].astype(np.int64)
    return part if part.shape[1] == width else np.pad(part, ((0, 0), (0, width - part.shape[1])), padding)
