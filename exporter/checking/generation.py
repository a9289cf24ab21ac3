"""Compares each step's logits with those of the model's own `generate`, with both fed the same tokens.

Tokens alone would raise a false alarm at each near tie, and would hide a cache that is only a little stale.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from exporter.artifact.entries import EntriesManifest
from exporter.artifact.generation import DECODE, ENCODE
from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.execution import libraries
from exporter.execution.generation.prompts import input_names, prompt_of
from exporter.execution.generation.settings import Settings, settings_of
from exporter.frontend.generation.probes import Probe, probes
from exporter.frontend.generation.reference import eager_steps
from exporter.frontend.sandbox import Copier

from .calls import Arithmetic, Calls, Key, Observed, Tensors
from .entry_calls import as_one_function

DEFAULT_STEPS = 6


def probes_of(
    manifest: EntriesManifest, model: Any, given: Sequence[Any], steps: int | None, explore: bool, seed: int
) -> list[Probe]:
    """`given` are the user's prompts, each as the keywords of `generate` or as its first argument."""
    assert manifest.generation
    if steps is not None and steps < 1:
        raise UsageError(f"steps must be at least 1, not {steps}")
    found = [_given_probe(manifest, model, each, steps or DEFAULT_STEPS, at) for at, each in enumerate(given)]
    if explore or not found:
        specs = manifest.entries[ENCODE].signature.caller_inputs if ENCODE in manifest.entries else ()
        source = {
            spec.name: torch.ones(
                spec.reshaped_from or spec.static_shape, dtype=getattr(torch, spec.model_dtype)
            )
            for spec in specs
        }
        found += probes(model, manifest.generation, source or None, steps or DEFAULT_STEPS, seed, fills=True)
    return found


def _given_probe(manifest: EntriesManifest, model: Any, given: Any, steps: int, place: int) -> Probe:
    assert manifest.generation
    names = input_names(manifest)
    if not isinstance(given, Mapping):
        given = dict(zip(names[:2], given if isinstance(given, (tuple, list)) else [given], strict=False))
    if unknown := given.keys() - {*names, "max_new_tokens"}:
        raise UsageError(f"the check compares logits, and takes {', '.join(names)}, not {min(unknown)}")
    config = manifest.generation.config
    prompt = prompt_of(
        manifest, given, settings_of({k: config[k] for k in config if k in Settings.__struct_fields__}, {})
    )
    if (room := manifest.generation.max_length - prompt.tokens.shape[1]) < 1:
        raise UsageError(f"the prompt has {prompt.tokens.shape[1]} tokens, which leaves no room for another")
    arrays = {"input_ids": prompt.tokens, "attention_mask": prompt.mask}
    if prompt.source is not None:
        # Eager gets the source as it was given, so that the check covers the padding to the encoder's size.
        length = np.shape(given[names[0]])[1]
        arrays = {name: array[:, :length] for name, array in prompt.source.items()}
        arrays["decoder_input_ids"] = prompt.tokens
    inputs = {
        name: torch.tensor(x) if x.dtype.kind == "i" else torch.tensor(x.astype(np.float64)).to(model.dtype)
        for name, x in arrays.items()
    }
    return Probe(f"prompt {place + 1}", inputs, min(given.get("max_new_tokens", steps), room))


class GenerationCalls(Calls):
    """One call for each probe. Every run is fed the tokens that the first eager run chose."""

    def __init__(self, model: Any, manifest: EntriesManifest, tests: Sequence[Probe]) -> None:
        super().__init__(model, as_one_function(manifest), [])
        self._probes, self._fed = tests, dict[int, torch.Tensor]()
        self._logits = manifest.entries[DECODE].signature.with_role(Role.OUTPUT)[0]
        source = manifest.entries[ENCODE].signature.caller_inputs[0] if ENCODE in manifest.entries else None
        self._source_length = (source.reshaped_from or source.static_shape)[1] if source else 0
        self.add_calls([probe.inputs for probe in tests])

    def _key_of(self, index: int, step: int) -> Key:
        return Key(index, Role.OUTPUT, f"logits of step {step + 1} after {self._probes[index].name}")

    def step(self, index: int, copier: Copier, arithmetic: Arithmetic, before: Tensors) -> Observed:
        inputs = {name: copier(tensor) for name, tensor in self.inputs[index].items()}
        with torch.no_grad(), arithmetic():
            tokens, logits = eager_steps(self.model, inputs, self._probes[index].steps, self._fed.get(index))
        self._fed.setdefault(index, tokens)
        # `generate` widens the model's logits, which are judged in their own dtype.
        dtype = torch.float64 if copier.wide else getattr(torch, self._logits.model_dtype)
        return Observed({self._key_of(index, step): each.to(dtype) for step, each in enumerate(logits)})

    def run_program(self, compiled: Any, manifest: Any) -> Iterator[dict[Key, torch.Tensor]]:
        as_tensor: Any = libraries.torch_library().from_session
        for index, probe in enumerate(self._probes):
            steps = probe.logits(compiled.sequences, self._fed[index], self._source_length)
            yield {self._key_of(index, step): as_tensor(self._logits, x) for step, x in enumerate(steps)}
