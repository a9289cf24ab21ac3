"""Loads a pretrained model by name, with example inputs and its dynamic sizes."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from exporter.errors import UsageError
from exporter.frontend.capture.dynamic_sizes import IfPossible
from exporter.frontend.sandbox import sandbox
from exporter.frontend.tensors import resized

from . import config_inputs
from .config_inputs import BATCH, Inputs

Loaded = TypeVar("Loaded")

_SENTENCES = [
    "A model is exported once, and then it runs on inputs of many sizes.",
    "So this one is shorter.",
]
# The names of an input's axes after the batch, from the last one backwards.
_AXES = {
    **dict.fromkeys(("pixel_values", "pixel_mask", "x"), ("width", "height")),
    "input_values": ("samples",),
    "decoder_input_ids": ("decoder_length",),
}


class Pretrained(NamedTuple):
    model: torch.nn.Module
    inputs: Inputs
    notices: list[str]


def is_named(spec: str) -> bool:
    return spec.startswith(("hf:", "timm:")) and not os.path.exists(spec)


def load_named(spec: str) -> Pretrained:
    return _load(spec, _from_transformers if spec.startswith("hf:") else _from_timm)


def load_generating(spec: str) -> tuple[torch.nn.Module, Any, list[str]]:
    """The model, its tokenizer or processor if it has one, and notices."""
    if not spec.startswith("hf:"):
        raise UsageError(f"--generate needs a model of transformers, not {spec}")
    return _load(spec, _generating)


def _load(spec: str, load: Callable[[Any, str], Loaded]) -> Loaded:
    source, _, name = spec.partition(":")
    package = "transformers" if source == "hf" else "timm"
    if not name:
        raise UsageError(f"{spec} needs the name of a model after its colon")
    try:
        library = importlib.import_module(package)
    except ImportError as error:
        raise UsageError(f"{spec} needs {package}: pip install {package}") from error
    try:
        return load(library, os.path.expanduser(name))
    except Exception as error:
        raise UsageError(f"{package} cannot load {name}: {str(error).strip():.400}") from error


def _from_timm(timm: Any, name: str) -> Pretrained:
    is_repository = "/" in name and ":" not in name
    prefix = "local-dir:" if os.path.isdir(name) else "hf-hub:" * is_repository
    model = timm.create_model(prefix + name, pretrained=True).eval()
    shape = timm.data.resolve_model_data_config(model)["input_size"]
    return Pretrained(model, {next(iter(config_inputs.parameters_of(model))): torch.randn(BATCH, *shape)}, [])


def _from_transformers(transformers: Any, name: str) -> Pretrained:
    """Code that a repository brings with it is never run."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
    model = kind.from_pretrained(name, trust_remote_code=False).eval()
    with sandbox(model):
        try:
            inputs = _processed(
                transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False), model
            )
            with torch.no_grad():
                model(**inputs)
            return Pretrained(model, inputs, [])
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:120]
            notice = f"the inputs follow the model's config, since its processor gave none ({reason})"
            return Pretrained(model, config_inputs.working_inputs(model), [notice])


def _generating(transformers: Any, name: str) -> tuple[torch.nn.Module, Any, list[str]]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None or not kind.can_generate():
        kind = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
    notices = []
    if config.dtype not in (None, torch.float32):
        stored = str(config.dtype).removeprefix("torch.")
        notices.append(
            f"the weights were widened from {stored} to float32, which the CPU runtimes compute in"
        )
    model = kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
    try:
        load = (
            transformers.AutoTokenizer if model.main_input_name == "input_ids" else transformers.AutoProcessor
        )
        return model, load.from_pretrained(name, trust_remote_code=False), notices
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:120]
        return model, None, [*notices, f"no tokenizer is saved, since none could be loaded ({reason})"]


def _processed(processor: Any, model: Any) -> Inputs:
    parameters, chance = config_inputs.parameters_of(model), np.random.default_rng(0)
    inputs: dict[str, Any] = {}
    if "pixel_values" in parameters:
        images = list(chance.integers(0, 256, (BATCH, 240, 320, 3), np.uint8))
        inputs |= getattr(processor, "image_processor", processor)(images=images, return_tensors="pt")
    if "input_values" in parameters or "input_features" in parameters:
        extractor = getattr(processor, "feature_extractor", processor)
        sounds = list(chance.normal(0, 0.1, (BATCH, extractor.sampling_rate)).astype(np.float32))
        inputs |= extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    if "input_ids" in parameters:
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs |= tokenizer(_SENTENCES, padding=True, return_tensors="pt")
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = config_inputs.decoder_tokens(model.config)
    return {
        name: tensor.to(model.dtype) if tensor.is_floating_point() else tensor
        for name, tensor in inputs.items()
        if name in parameters and isinstance(tensor, torch.Tensor)
    }


def dynamic_shapes(
    model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
) -> dict[str, dict[int, IfPossible]]:
    """The batch, and each length or side of an image that the model also takes in another size."""
    axes: dict[str, list[tuple[str, int]]] = {}
    lengths: dict[int, str] = {}  # A mask goes with the input of its length.
    for name, tensor in inputs.items():
        if name in _AXES:
            own = _AXES[name][: tensor.dim() - 1]
        else:
            own = (lengths.get(tensor.shape[-1], "length"),) if tensor.dim() == 2 else ()
        if len(own) == 1 and "decoder" not in name:
            lengths.setdefault(tensor.shape[-1], own[0])
        if name == "input_features" and tensor.dim() == 3:
            axis = 1 + (tensor.shape[2] > tensor.shape[1])
            axes.setdefault(lengths.setdefault(tensor.shape[axis], "frames"), []).append((name, axis))
        for size, axis in (*zip(own, range(tensor.dim() - 1, 0, -1), strict=False), ("batch", 0)):
            axes.setdefault(size, []).append((name, axis))
    shapes: dict[str, dict[int, IfPossible]] = {name: {} for name in inputs}
    for size, places in axes.items():
        if len({inputs[name].shape[axis] for name, axis in places}) == 1 and _may_vary(model, inputs, places):
            for name, axis in places:
                shapes[name][axis] = IfPossible(size)
    return shapes


def _may_vary(
    model: torch.nn.Module, inputs: Mapping[str, torch.Tensor], places: list[tuple[str, int]]
) -> bool:
    """Half the size keeps most multiples, and is cheap."""
    other = dict(inputs)
    for name, axis in places:
        shape = list(other[name].shape)
        shape[axis] = (shape[axis] + 1) // 2 if shape[axis] < 128 else shape[axis] // 64 * 32
        other[name] = resized(other[name], shape)
    with contextlib.suppress(Exception), sandbox(model), torch.no_grad():
        model(**other)
        return True
    return False
