"""Tensor subclasses that wrap plain tensors, as torchao's quantised weights do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import torch_private


def is_wrapper_class(kind: type) -> bool:
    """A jagged tensor has parts too, but its own way into a trace."""
    return hasattr(kind, "__tensor_flatten__") and kind.__name__ != "NestedTensor"


def is_wrapper(item: Any) -> bool:
    return is_wrapper_class(type(item))


def parts_of(wrapper: Any) -> dict[str, torch.Tensor]:
    """The plain tensors inside, at any depth, by their paths."""
    found: dict[str, torch.Tensor] = {}
    for name in wrapper.__tensor_flatten__()[0]:
        part = getattr(wrapper, name)
        found |= (
            {f"{name}.{key}": each for key, each in parts_of(part).items()}
            if is_wrapper(part)
            else {name: part}
        )
    return found


def with_parts(wrapper: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The same kind of tensor around what `replace` makes of each plain one."""
    names, context = wrapper.__tensor_flatten__()
    old = {name: getattr(wrapper, name) for name in names}
    new = {
        name: with_parts(part, replace) if is_wrapper(part) else replace(part) for name, part in old.items()
    }
    if all(new[name] is old[name] for name in names):
        return wrapper
    with torch_private.outside_the_trace():
        return type(wrapper).__tensor_unflatten__(new, context, wrapper.shape, wrapper.stride())
