"""The entries of a generator as PyTorch code: calls of the unedited model on a cache of a fixed size."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from exporter.artifact.generation import ENCODE, Generation
from exporter.frontend.capture.entries import Example
from exporter.frontend.methods import Method
from exporter.frontend.raising import require

from . import caches

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


class DecoderSteps:
    """`prefill` and `decode` of a decoder-only model.

    Attributes:
        cache: The model's cache.
        sequence: `length` counts the cache's used slots, and `mask` says which of them are not padding.
    """

    def __init__(self, model: Any, generation: Generation) -> None:
        self.model, self.generation = model, generation
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self._parameters), "cache")
        self.cache, self._layers = self._new_cache()
        mask = torch.zeros(
            generation.batch_size, generation.max_length, dtype=torch.bool, device=model.device
        )
        self.sequence = SimpleNamespace(length=mask.new_zeros((), dtype=torch.int64), mask=mask)

    def _new_cache(self) -> tuple[Any, list[Any]]:
        """The cache, and its layers that count tokens."""
        cache = caches.fixed_cache(self.model.config, self.generation.max_length)
        return cache, cache.layers

    def examples(self) -> dict[str, Example]:
        generation, examples = self.generation, {}
        for count in dict.fromkeys((generation.chunk, 1)):
            ones = np.ones((generation.batch_size, count), np.int64)
            for name, inputs in generation.calls(ones, ones, 0):
                examples[name] = self._example(name, self._tensors(inputs))
        return examples

    def _example(self, name: str, inputs: Mapping[str, Tensor]) -> Example:
        held = {"cache": self.cache, "sequence": self.sequence}
        return Example(Method(getattr(self, name), self.model, held), tuple(inputs.values()))

    def _tensors(self, inputs: Mapping[str, np.ndarray | Tensor]) -> dict[str, Tensor]:
        return {name: torch.as_tensor(array, device=self.model.device) for name, array in inputs.items()}

    def allocate(self) -> None:
        """A cache makes its tensors in the first call, and a recurrent layer takes another path after it."""
        for name, example in self.examples().items():
            if name != ENCODE:
                example.method(*example.args)
            for tensor in caches.tensors_in(self.cache, self.sequence):
                tensor.zero_()

    def with_own_cache(self) -> DecoderSteps:
        return copy.deepcopy(self, {id(self.model): self.model})

    def call(self, entry: str, inputs: Mapping[str, Any]) -> np.ndarray | None:
        """As a runtime calls an entry, but in eager PyTorch."""
        result = getattr(self, entry)(*self._tensors(inputs).values())
        return None if result is None else result["logits"].double().numpy(force=True)

    def decode(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        # transformers' recurrent layers take a single token for a real one, so padding is undone here.
        states = caches.recurrent_states(self._layers)
        before = [state.clone() for state in states]
        result = self.prefill(input_ids, attention_mask)
        for state, old in zip(states, before, strict=True):
            state.copy_(torch.where(attention_mask.reshape(-1, *[1] * (state.dim() - 1)) != 0, state, old))
        return result

    def prefill(
        self, input_ids: Tensor, attention_mask: Tensor, length: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Only the first `length` tokens count. Later calls write over the slots of the others."""
        sequence, width, room = self.sequence, input_ids.shape[1], self.generation.max_length
        require(
            (sequence.length >= 0) & (sequence.length <= room - width), f"the cache of {room} tokens is full"
        )
        # The clamps change nothing after the checks, but prove every index that follows from them.
        start, last = sequence.length.clamp(0, room - width), None
        columns, is_real = torch.arange(width, device=input_ids.device), attention_mask != 0
        if length is not None:
            require((length >= 1) & (length <= width), f"length must be from 1 to {width}")
            last, is_real = (length.clamp(1, width) - 1).reshape(1), is_real & (columns < length)
        positions = (sequence.mask.sum(1, keepdim=True) + is_real.cumsum(1) - 1).masked_fill(~is_real, 0)
        inputs = {
            "input_ids": input_ids,
            "position_ids": positions,
            "logits_to_keep": 1 if last is None else last,
        }
        logits = self._run_model(inputs, is_real, start).logits
        sequence.length.add_(width if length is None else length)
        if last is not None and logits.shape[1] > 1:
            logits = logits.index_select(1, last)
        return {"logits": logits[:, -1]}

    def _run_model(self, inputs: dict[str, Any], is_real: Tensor, start: Tensor) -> Any:
        mask = self.sequence.mask.index_copy_(
            1, torch.arange(is_real.shape[1], device=start.device) + start, is_real
        )
        # Attention reads the mask from its start, and a recurrent layer reads the last columns.
        if any(map(caches.is_recurrent, self._layers)):
            mask = torch.cat([mask, is_real], 1) if caches.has_attention(self._layers) else is_real
        with caches.counting_from(self._layers, start):
            return self._call_model(inputs | {"attention_mask": mask.long()})

    def _call_model(self, inputs: dict[str, Any]) -> Any:
        taken = {name: value for name, value in inputs.items() if name in self._parameters}
        return self.model(**taken, **{self._cache_keyword: self.cache}, use_cache=True, return_dict=True)


class ShiftingSteps(DecoderSteps):
    """For a model that takes the last slots of its cache for the newest tokens. Each call moves the cache."""

    def _new_cache(self) -> tuple[Any, list[Any]]:
        cache, layers = super()._new_cache()
        layers[:] = [caches.ShiftingLayer(self.generation.max_length) for _ in layers]
        return cache, layers

    def _run_model(self, inputs: dict[str, Any], is_real: Tensor, start: Tensor) -> Any:
        mask = caches.shift_in(self.sequence.mask, is_real, 1)
        with caches.counting_from(self._layers, start.new_full((), mask.shape[1] - is_real.shape[1])):
            return self._call_model(inputs | {"attention_mask": mask.long()})


class OwnStateSteps(DecoderSteps):
    """For a recurrent model that makes its state itself, in a form of its own."""

    def _new_cache(self) -> tuple[Any, list[Any]]:
        tokens = torch.ones(self.generation.batch_size, 1, dtype=torch.int64, device=self.model.device)
        return self.model(input_ids=tokens, use_cache=True, return_dict=True)[self._cache_keyword], []

    def _run_model(self, inputs: dict[str, Any], is_real: Tensor, start: Tensor) -> Any:
        result = self._call_model(inputs | {"attention_mask": is_real.long()})
        for kept, new in zip(*map(caches.tensors_in, (self.cache, result[self._cache_keyword])), strict=True):
            if kept is not new:
                kept.copy_(new)
        return result


class EncoderDecoderSteps(DecoderSteps):
    """Adds `encode`, which fills the cross-attention cache. `source` holds example inputs of the encoder."""

    def __init__(self, model: Any, generation: Generation, source: Mapping[str, Tensor]) -> None:
        super().__init__(model, generation)
        self._source = dict(source)
        encoded, cross = self._encoded(**source)
        self.cache = EncoderDecoderCache(self.cache, cross)
        self.sequence.encoded = encoded.clone()
        self.sequence.source_mask = source["attention_mask"].clone() if "attention_mask" in source else None

    def examples(self) -> dict[str, Example]:
        held = {"cache": self.cache, "sequence": self.sequence}
        return {ENCODE: Example(Method(self.encode, self.model, held), (), self._source)} | super().examples()

    def call(self, entry: str, inputs: Mapping[str, Any]) -> np.ndarray | None:
        if entry != ENCODE:
            return super().call(entry, inputs)
        self.encode(**{name: x.to(self._source[name].dtype) for name, x in self._tensors(inputs).items()})
        return None

    def encode(self, **source: Tensor) -> None:
        encoded, cross = self._encoded(**source)
        for kept, layer in zip(self.cache.cross_attention_cache.layers, cross.layers, strict=True):
            kept.keys.copy_(layer.keys)
            kept.values.copy_(layer.values)
        self.sequence.encoded.copy_(encoded)
        if self.sequence.source_mask is not None:
            self.sequence.source_mask.copy_(source["attention_mask"])

    def _encoded(self, **source: Tensor) -> tuple[Tensor, Any]:
        """A first step of the decoder projects the keys and values. The rest of that step is dead code."""
        encoded = self.model.get_encoder()(**source, return_dict=True)[0]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        tokens = encoded.new_zeros((len(encoded), 1), dtype=torch.int64)
        inputs = self._after(encoded, source.get("attention_mask"), tokens)
        self.model(**inputs, **{self._cache_keyword: cache}, use_cache=True)
        return encoded, cache.cross_attention_cache

    def _run_model(self, inputs: dict[str, Any], is_real: Tensor, start: Tensor) -> Any:
        sequence = self.sequence
        with caches.counting_from(self._layers, start):
            return self._call_model(self._after(sequence.encoded, sequence.source_mask, inputs["input_ids"]))

    def _after(self, encoded: Tensor, mask: Tensor | None, tokens: Tensor) -> dict[str, Any]:
        inputs = {"encoder_outputs": BaseModelOutput(encoded), "decoder_input_ids": tokens}
        return inputs if mask is None else inputs | {"attention_mask": mask}
