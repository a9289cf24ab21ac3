"""The tensors that `generate` is given, checked and completed as transformers completes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from exporter.artifact.entries import EntriesManifest
from exporter.artifact.generation import ENCODE
from exporter.artifact.sequences import padded_source
from exporter.artifact.storage import numpy_dtype_of_model
from exporter.errors import UsageError
from exporter.execution import libraries

from .settings import Settings

_MASK = "attention_mask"


@dataclass(frozen=True)
class Prompt:
    """The decoder's first tokens with their mask, and the encoder's inputs if there is an encoder."""

    tokens: np.ndarray
    mask: np.ndarray
    source: dict[str, np.ndarray] | None = None


def input_names(manifest: EntriesManifest) -> tuple[str, ...]:
    """The keywords of `generate` that are tensors. The first is the one that may be given by position."""
    if ENCODE not in manifest.entries:
        return "input_ids", _MASK
    return manifest.entries[ENCODE].signature.caller_inputs[0].name, _MASK, "decoder_input_ids"


def prompt_of(manifest: EntriesManifest, given: Mapping[str, Any], settings: Settings) -> Prompt:
    if ENCODE in manifest.entries:
        source = _source(manifest, given, settings)
        tokens = _decoder_tokens(manifest, given, settings, len(next(iter(source.values()))))
        return Prompt(tokens, np.ones_like(tokens), source)
    if "input_ids" not in given and settings.bos_token_id is None:
        raise UsageError("generate needs input_ids, since the model has no token to begin with")
    tokens = _integers("input_ids", given.get("input_ids", [[settings.bos_token_id]]))
    mask = _mask_of(tokens, given, settings)
    if (np.diff(mask, axis=1) < 0).any() or not mask[:, -1].all():
        cause = _MASK if _MASK in given else f"the mask that follows from pad_token_id={settings.padding}"
        raise UsageError(
            f"{cause} hides a token after the start of a row. Pad the prompts on the left "
            '(padding_side="left"), and pass their attention_mask'
        )
    return Prompt(tokens, mask)


def _integers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        raise UsageError(f"the rows of {name} differ in length; pad them") from None
    if array.ndim != 2 or not array.size:
        raise UsageError(f"{name} must be [batch, length] and not empty, but is {list(array.shape)}")
    if name != _MASK and array.dtype.kind not in "iu":
        raise UsageError(f"{name} must hold integers, not {array.dtype}")
    return array.astype(np.int64)


def _mask_of(tokens: np.ndarray, given: Mapping[str, Any], settings: Settings) -> np.ndarray:
    if _MASK not in given:
        hides_padding = settings.padding is not None and settings.padding not in settings.eos_token_id
        return (tokens != settings.padding).astype(np.int64) if hides_padding else np.ones_like(tokens)
    mask = _integers(_MASK, given[_MASK])
    if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
        raise UsageError(f"{_MASK} must hold zeros and ones in the shape {list(tokens.shape)} of input_ids")
    return mask


def _source(manifest: EntriesManifest, given: Mapping[str, Any], settings: Settings) -> dict[str, np.ndarray]:
    spec, *masks = manifest.entries[ENCODE].signature.caller_inputs
    if spec.name not in given:
        raise UsageError(f"generate needs {spec.name}, which the encoder takes")
    shape = list(spec.reshaped_from or spec.static_shape)[1:]
    if spec.name == "input_ids":
        tokens = _integers(spec.name, given[spec.name])
        if tokens.shape[1] > shape[0]:
            raise UsageError(
                f"input_ids has {tokens.shape[1]} tokens, and the encoder takes at most {shape[0]}; "
                "export it with a greater max_source_length"
            )
        mask = _mask_of(tokens, given, settings)
        if not mask.any(1).all():
            raise UsageError(f"{_MASK} hides every token of a row")
        return padded_source({"input_ids": tokens, _MASK: mask}, shape[0])
    array = libraries.to_session(spec, given[spec.name]).astype(numpy_dtype_of_model(spec), copy=False)
    if list(array.shape[1:]) != shape or not len(array):
        raise UsageError(
            f"{spec.name} is {list(array.shape)}, and the encoder takes rows of {shape}; "
            "pad it to that size, or cut a longer recording into parts"
        )
    if not masks:  # The encoder has no use for a mask.
        return {spec.name: array}
    ones = np.ones((len(array), *masks[0].static_shape[1:]), np.int64)
    return {spec.name: array, _MASK: _mask_of(ones, given, settings) if _MASK in given else ones}


def _decoder_tokens(
    manifest: EntriesManifest, given: Mapping[str, Any], settings: Settings, rows: int
) -> np.ndarray:
    start = (
        settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    )
    if start is None:
        raise UsageError("the model has no decoder_start_token_id; pass one")
    first = np.full((rows, 1), start, np.int64)
    if "decoder_input_ids" not in given:
        return first
    tokens = _integers("decoder_input_ids", given["decoder_input_ids"])
    if len(tokens) != rows:
        raise UsageError(f"decoder_input_ids has {len(tokens)} rows, and the encoder's input has {rows}")
    assert manifest.generation
    is_started = manifest.generation.keeps_decoder_prompt or (tokens[:, 0] == start).any()
    return tokens if is_started else np.concatenate([first, tokens], 1)
