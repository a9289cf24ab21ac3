"""Loads saved weights into a model: safetensors, or a state dict read with `weights_only`."""

from __future__ import annotations

import json
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from exporter.errors import UsageError

# Where training scripts keep the state dict in a checkpoint, and what wrappers put before its names.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "module")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def load_weights(model: Any, path: Path) -> list[str]:
    """Every weight of the model must be in the file, and the other way round. The result is notices."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()  # The module shares the program's tensors.
    if not isinstance(model, torch.nn.Module):
        raise UsageError("--weights needs a model that is a module, and this one is a function")
    own = model.state_dict(keep_vars=True)
    state = _without_wrappers(_state_dict(_read(path), path), own)
    _share_tied(state, own, path)
    loadable = {
        id(tensor): tensor
        for name, tensor in own.items()
        if name in state and isinstance(tensor, torch.Tensor)
    }
    for tensor in loadable.values():
        if tensor.is_meta:
            _give_memory(tensor)
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:]]
        raise UsageError(f"{path} does not fit the model: {_some(problems, 3, ' ')}") from None
    if missing or unexpected:
        problems = [f"the file lacks {_some(missing)}"] * bool(missing)
        problems += [f"the model has no {_some(unexpected)}"] * bool(unexpected)
        raise UsageError(f"{path} does not fit the model: {'; '.join(problems)}")
    pairs = [(saved, own.get(name)) for name, saved in state.items() if isinstance(saved, torch.Tensor)]
    casts = {
        (saved.dtype, wanted.dtype)
        for saved, wanted in pairs
        if wanted is not None and saved.dtype != wanted.dtype
    }
    return sorted(
        f"{path.name} holds {saved} weights, converted to the model's {its}" for saved, its in casts
    )


def _some(items: Collection[str], count: int = 5, separator: str = ", ") -> str:
    return separator.join(list(items)[:count]) + f" and {len(items) - count} more" * (len(items) > count)


def _read(path: Path) -> Any:
    """The content decides the format, whatever the file is called."""
    import safetensors.torch

    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise UsageError(f"cannot read the weights {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if path.name.endswith(".index.json"):
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {name: tensor for shard in shards for name, tensor in _read(path.parent / shard).items()}
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(
                f"{path} holds Python objects other than tensors, and reading those could run code. "
                "Save only the weights: torch.save(model.state_dict(), path)"
            ) from error
        raise UsageError(f"{path} is damaged, or is neither a safetensors file nor a state dict") from error


def _state_dict(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a state dict")
    for key in _CHECKPOINT_KEYS:
        if isinstance(content.get(key), Mapping):
            return _state_dict(content[key], path)
    return {str(name): value for name, value in content.items()}


def _without_wrappers(state: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    while state and not state.keys() <= own.keys():
        prefix = next(
            (wrapper for wrapper in _WRAPPER_PREFIXES if all(name.startswith(wrapper) for name in state)),
            None,
        )
        if prefix is None or state.keys() & own.keys():
            break
        state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state


def _share_tied(state: dict[str, Any], own: Mapping[str, Any], path: Path) -> None:
    """safetensors stores a tied weight under one of its names."""
    aliases: dict[int, list[str]] = {}
    for name, tensor in own.items():
        if isinstance(tensor, torch.Tensor):
            aliases.setdefault(id(tensor), []).append(name)
    for names in aliases.values():
        if len(names) > 1 and (saved := [name for name in names if name in state]):
            for name in names:
                if not torch.equal(state.setdefault(name, state[saved[0]]), state[saved[0]]):
                    raise UsageError(
                        f"{name} and {saved[0]} are one tensor in the model, but differ in {path}"
                    )


def _give_memory(tensor: torch.Tensor) -> None:
    """In place, so that tied weights stay tied."""
    real = torch.empty_like(tensor, device="cpu")
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, real)
