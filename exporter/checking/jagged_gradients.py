"""Eager gradients of sums and means over a ragged axis, for which PyTorch has no backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from exporter._support.attributes import replaced
from exporter.frontend.torch_private import NestedTensor

_REDUCTIONS = (torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean)
_pytorchs_own = NestedTensor.__torch_function__


def _by_sequence(
    reduce: Callable[..., Any], input: Any, dim: Any = None, keepdim: bool = False, **options: Any
) -> torch.Tensor | None:
    axes = [axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim or ())]
    if axes != [1] or isinstance(input.shape[1], int) or not input.requires_grad:
        return None
    return torch.stack([reduce(sequence, 0, keepdim, **options) for sequence in input.unbind()])


def _dispatch(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    reduced = _by_sequence(function, *args, **(kwargs or {})) if function in _REDUCTIONS else None
    return _pytorchs_own(function, types, args, kwargs) if reduced is None else reduced


def reducing_by_sequence() -> contextlib.AbstractContextManager[None]:
    """Inside, each sequence of a jagged tensor that needs a gradient is reduced as a plain tensor."""
    return replaced(NestedTensor, "__torch_function__", classmethod(_dispatch))
