"""Makes a built-in architecture, with random weights and example inputs."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch

from exporter.frontend.sandbox import sandbox

from .architectures import (
    ARCHITECTURES,
    CLASSIFIER_IMAGE_SIZE,
    FRAMES,
    IMAGE_SIZE,
    MEL_BINS,
    VOCABULARY,
    Architecture,
)

_BATCH, _LENGTH = 2, 7


def _tokens(length: int) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (_BATCH, length))


def _padding_mask(model: Any) -> torch.Tensor:
    mask = torch.ones(_BATCH, _LENGTH, dtype=torch.int64)
    mask[1, -2:] = 0
    return mask


def _filled_cache(model: Any) -> Any:
    with torch.no_grad():
        return model(_tokens(_LENGTH), use_cache=True).past_key_values


def _signal(*shape: int) -> Callable[[Any], torch.Tensor]:
    return lambda model: torch.randn(_BATCH, *shape).to(next(model.parameters()).dtype)


INPUTS: dict[str, Callable[[Any], Any]] = {
    "input_ids": lambda model: _tokens(_LENGTH),
    "next_token": lambda model: _tokens(1),
    "decoder_input_ids": lambda model: _tokens(5),
    "attention_mask": _padding_mask,
    "past_key_values": _filled_cache,
    "pixel_values": _signal(3, IMAGE_SIZE, IMAGE_SIZE),
    "x": _signal(3, CLASSIFIER_IMAGE_SIZE, CLASSIFIER_IMAGE_SIZE),
    "input_features": _signal(MEL_BINS, FRAMES),
    "input_values": _signal(96),
}


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """Fresh models have zero biases, unit scales and weights too small to bend, which would hide faults."""
    for parameter in model.parameters():
        if not (parameter.is_floating_point() and parameter.numel()):
            continue
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(std=0.2)
            module.running_var.uniform_(0.25, 0.75)


def _construct(package: Any, architecture: Architecture) -> torch.nn.Module:
    settings = copy.deepcopy(architecture.settings)
    if architecture.package == "torchvision":
        return package.models.get_model(architecture.model_class, **settings)
    model_class = getattr(package, architecture.model_class)
    return model_class(model_class.config_class(**settings))


def build(name: str, dtype: str = "float32", seed: int = 0) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The model, in evaluation mode, and its keyword arguments."""
    architecture = ARCHITECTURES[name]
    package = importlib.import_module(architecture.package)
    with sandbox():
        torch.default_generator.manual_seed(seed)
        model = _construct(package, architecture).eval()
        randomise(model)
        model.to(getattr(torch, dtype))
        inputs = {key: INPUTS[key](model) for key in architecture.inputs}
    return model, {"input_ids" if key == "next_token" else key: value for key, value in inputs.items()}
