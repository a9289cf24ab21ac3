"""Random inputs for a transformers model, from its config and the parameters of its `forward`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]

BATCH, LENGTH = 2, 7
_IMAGE_SIDE, _FRAMES, _SAMPLES = 64, 64, 4000
_SIGNALS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


def parameters_of(model: torch.nn.Module) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(model.forward).parameters)


def setting(config: Any, *names: str, parts: tuple[str, ...] = ()) -> Any:
    """The first of the names that a part of the config, the config or any other part has a value for."""
    inner = [getattr(config, part, None) for part in (*parts, *getattr(config, "sub_configs", ()))]
    for holder, name in itertools.product([*inner[: len(parts)], config, *inner[len(parts) :]], names):
        if (value := getattr(holder, name, None)) is not None:
            return value
    return None


def _tokens(config: Any, length: int, parts: tuple[str, ...]) -> Tensor:
    """Without the tokens that mean something to the model."""
    count = setting(config, "vocab_size", parts=parts) or 100
    holders = (config, *(getattr(config, part) for part in config.sub_configs if getattr(config, part, None)))
    special = {
        value
        for holder in holders
        for key, value in vars(holder).items()
        if key.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    ordinary = torch.tensor([token for token in range(min(count, 1000)) if token not in special])
    return ordinary[torch.randint(len(ordinary), (BATCH, length))]


def decoder_tokens(config: Any) -> Tensor:
    return _tokens(config, LENGTH - 2, ("decoder", "text_config"))


def _text(config: Any, parameters: dict[str, inspect.Parameter]) -> Inputs:
    inputs = {"input_ids": _tokens(config, LENGTH, ("text_config", "encoder"))}
    if "attention_mask" in parameters:
        lengths = torch.randint(LENGTH // 2, LENGTH, (BATCH, 1)).index_fill(
            0, torch.randint(BATCH, ()), LENGTH
        )
        inputs["attention_mask"] = (torch.arange(LENGTH) < lengths).long()
    return inputs


def _signal_shapes(config: Any, name: str) -> list[tuple[int, ...]]:
    """Models order their axes in several ways."""
    if name == "input_values":
        bins, frames = setting(config, "num_mel_bins"), setting(config, "max_length")
        return [
            (_SAMPLES,),
            (setting(config, "audio_channels") or 1, _SAMPLES),
            *[(frames, bins)] * bool(bins and frames),
        ]
    if name == "input_features":
        names = (
            "num_mel_bins",
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "input_dim",
            "feature_size",
        )
        bins = setting(config, *names, parts=("audio_config", "encoder_config")) or 80
        positions = setting(config, "max_source_positions", parts=("audio_config",))
        return [(_FRAMES, bins), (bins, _FRAMES), *([(bins, 2 * positions)] if positions else [])]
    parts = ("vision_config",)
    size = setting(config, "image_size", parts=parts) or _IMAGE_SIDE
    image = (
        setting(config, "num_channels", parts=parts) or 3,
        *((size, size) if isinstance(size, int) else size),
    )
    frames = setting(config, "num_frames", "frames_per_clip", parts=parts) or 2
    return [image, (frames, *image), (image[0], *(2 * side for side in image[1:]))]


def _with_placeholders(model: Any, inputs: Inputs) -> Iterator[Inputs]:
    """A language model that sees images has a token in its text for each of an image's features."""
    token = setting(model.config, "image_token_id", "image_token_index")
    if token is None or not {"input_ids", "pixel_values"} <= inputs.keys():
        return
    with contextlib.suppress(Exception), torch.no_grad():
        features = model.get_image_features(inputs["pixel_values"])
        features = getattr(features, "pooler_output", features)[0]
        marks = torch.full((BATCH, features.numel() // features.shape[-1]), token)
        inputs = inputs | {"input_ids": torch.cat([marks, inputs["input_ids"]], 1)}
        if "attention_mask" in inputs:
            inputs["attention_mask"] = torch.cat([torch.ones_like(marks), inputs["attention_mask"]], 1)
    yield inputs


def candidates(model: Any) -> Iterator[Inputs]:
    """Calls that the model may accept, those that reach more of it first."""
    config, parameters = model.config, parameters_of(model)
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    text = _text(config, parameters) if "input_ids" in parameters else {}
    decoder = {"decoder_input_ids": decoder_tokens(config)} if "decoder_input_ids" in parameters else {}
    for name in (name for name in _SIGNALS if name in parameters):
        for shape in _signal_shapes(config, name):
            signal = {name: torch.randn(BATCH, *shape).to(dtype)}
            yield from _with_placeholders(model, text | decoder | signal) if text else ()
            if not (text and setting(config, "image_token_id", "image_token_index", "audio_token_id")):
                yield text | decoder | signal
                yield from [decoder | signal] * bool(text)
    if text:
        yield text | decoder


def working_inputs(model: Any) -> Inputs:
    """The first candidate that the model runs on. Raises the model's last error if there is none."""
    error: Exception = ValueError(f"no inputs are known for ({', '.join(parameters_of(model))})")
    for inputs in candidates(model):
        try:
            with torch.no_grad():
                model(**inputs)
        except Exception as caught:
            error = caught
        else:
            return inputs
    raise error
