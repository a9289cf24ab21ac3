"""The logits of each step of transformers' own `generate`, which is what a generator must match."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from exporter._support.attributes import replaced


def eager_steps(
    model: Any, inputs: Mapping[str, Tensor], steps: int, fed: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The new tokens, and the logits that each was chosen from. Nothing stops the search or changes a score.

    The tokens are the likeliest ones, or else those in `fed`.
    """
    logits: list[Tensor] = []

    def record(_: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores.clone())
        if fed is None:
            return scores
        return torch.zeros_like(scores).scatter(1, fed[:, len(logits) - 1, None].to(scores.device), 1.0)

    start = inputs["decoder_input_ids"][0, 0].item() if "decoder_input_ids" in inputs else None
    plain = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, decoder_start_token_id=start)
    with replaced(model, "generation_config", plain), quietly():
        tokens = transformers.GenerationMixin.generate(
            model, **inputs, logits_processor=transformers.LogitsProcessorList([record])
        )
    return tokens[:, -steps:], logits


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers' advice on these calls is not for the user, who did not make them."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
