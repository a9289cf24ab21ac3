"""What transformers knows of its models: their saved names, and the tensors that are computed, not saved."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# Each value by its new name, with the saved names that it is made of.
Entries = dict[str, tuple[Any, list[str]]]
# Buffers that old releases of transformers saved, and that its models now compute.
_ONCE_SAVED = r"(?:^|\.)(?:rotary_emb\.inv_freq|position_ids)$"


def pretrained_parts(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Each transformers model in the module, outermost first, with the prefix of its names."""
    if library := sys.modules.get("transformers.modeling_utils"):
        for name, module in model.named_modules():
            if isinstance(module, library.PreTrainedModel):
                yield name and f"{name}.", module


def converted(model: Any, saved: Mapping[str, Any]) -> Entries:
    """The entries as `from_pretrained` would load them.

    An entry that the model has no place for, or that cannot be converted, keeps its name.
    """
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    own = model.state_dict()
    result: Entries = {}
    merges: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(saved, key=library.dot_natural_key):  # Experts are stacked in this order.
        target, pattern = library.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target in own and pattern is not None:
            merges.setdefault(target, []).append((name, pattern))
        else:
            is_free = target in own and target not in result
            result[target if is_free else _unused(name, result)] = saved[name], [name]
    for target, sources in merges.items():
        names = [name for name, _ in sources]
        converter = copy.deepcopy(next(rule for rule in converters if sources[0][1] in rule.source_patterns))
        for name, pattern in sources:
            converter.add_tensor(target, name, pattern, saved[name])
        try:
            values = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            result |= {_unused(name, own): (saved[name], [name]) for name in names}
            continue
        for name, value in values.items():
            result[_unused(name, result)] = value[0] if isinstance(value, list) else value, names
    return result


def _unused(name: str, taken: Mapping[str, object]) -> str:
    """Two entries for one tensor must not replace each other, so the second stays as an extra."""
    return f"{name} (a second time)" if name in taken else name


def is_obsolete(model: torch.nn.Module, name: str) -> bool:
    """Whether transformers ignores this name in a checkpoint, as it does old GPT-2 files' masks."""
    for prefix, part in pretrained_parts(model):
        patterns = [_ONCE_SAVED, *(part._keys_to_ignore_on_load_unexpected or ())]
        if name.startswith(prefix) and any(re.search(pattern, name) for pattern in patterns):
            return True
    return False


def never_saved(model: torch.nn.Module) -> set[str]:
    """The names that `save_pretrained` leaves out, such as Marian's sinusoidal position tables."""
    return {
        prefix + name
        for prefix, part in pretrained_parts(model)
        for name in part._keys_to_ignore_on_save or ()
    }


def declared_ties(model: torch.nn.Module) -> dict[str, str]:
    """The source of each tied weight. Moving a model to the meta device unties its tensors."""
    return {
        prefix + target: prefix + source
        for prefix, part in pretrained_parts(model)
        for target, source in getattr(part, "all_tied_weights_keys", {}).items()
    }


def initialize(model: torch.nn.Module, name: str) -> None:
    """Runs the innermost transformers model's initialisation on the module that holds this tensor."""
    if owners := [part for prefix, part in pretrained_parts(model) if name.startswith(prefix)]:
        owners[-1]._init_weights(model.get_submodule(name.rpartition(".")[0]))
