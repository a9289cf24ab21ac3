"""transformers' own cache layers, made into state of a fixed size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from exporter.frontend.reach import Reached, walk

# Each layer counts its tokens. Here the generator counts them once, and lends each layer a copy for a call.
_COUNTS = ("cumulative_length", "cumulative_length_linear")


def fixed_cache(config: Any, length: int) -> Any:
    """A sliding layer gets room for the whole sequence, since transformers rolls it with a Python count.

    The mask still limits its attention to the window.
    """
    cache = cache_utils.StaticCache(config, max_cache_len=length)
    for place, layer in enumerate(cache.layers):
        if isinstance(layer, cache_utils.StaticSlidingWindowLayer):
            cache.layers[place] = _without_window(layer, length)
    return cache


def _without_window(layer: Any, length: int) -> Any:
    if is_recurrent(layer):
        return cache_utils.LinearAttentionAndStaticFullAttentionLayer(length, layer.number_of_states)
    if isinstance(layer, cache_utils.StaticCompressedLayer):
        return cache_utils.StaticCompressedLayer(max_cache_len=length)
    return cache_utils.StaticLayer(length)


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)


def sliding_windows(config: Any) -> list[int]:
    with contextlib.suppress(KeyError):
        return [
            layer.sliding_window
            for layer in cache_utils.DynamicCache(config=config).layers
            if getattr(layer, "is_sliding", False)
        ]
    return []


def has_recurrent_layers(config: Any) -> bool:
    with contextlib.suppress(KeyError):  # A kind of layer that has no fixed form.
        return any(map(is_recurrent, fixed_cache(config, 1).layers))
    return False


def has_attention(layers: list[Any]) -> bool:
    return any(isinstance(layer, cache_utils.CacheLayerMixin) for layer in layers)


def recurrent_states(layers: list[Any]) -> list[torch.Tensor]:
    tables = [
        table
        for layer in filter(is_recurrent, layers)
        for table in (layer.conv_states, layer.recurrent_states)
    ]
    return [state for table in tables for state in table.values() if state is not None]


@contextlib.contextmanager
def counting_from(layers: list[Any], start: torch.Tensor) -> Iterator[None]:
    counts = [(layer, name) for layer in layers for name in _COUNTS if hasattr(layer, name)]
    for layer, name in counts:
        setattr(layer, name, start.clone())
    try:
        yield
    finally:
        for layer, name in counts:
            setattr(layer, name, 0)


class ShiftingLayer(cache_utils.StaticLayer):
    """Keeps the newest token in the last slot, for a model that takes the cache's end for the present."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        return shift_in(self.keys, keys, -2), shift_in(self.values, values, -2)


def shift_in(held: torch.Tensor, new: torch.Tensor, axis: int) -> torch.Tensor:
    return held.copy_(torch.cat([held, new], axis).narrow(axis, new.shape[axis], held.shape[axis]))


def tensors_in(*holders: object) -> list[torch.Tensor]:
    """In a fixed order. A cache may refer to the model, whose weights are not its own."""
    found: list[torch.Tensor] = []

    def enter(step: Reached) -> bool:
        if isinstance(step.value, torch.Tensor):
            found.append(step.value)
        return not callable(step.value)

    walk(map(Reached, holders), enter)
    return found
