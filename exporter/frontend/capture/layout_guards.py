"""Leaves out the guards that only decide between a shortcut and the general way, where that is safe.

PyTorch asks whether a size is 1, or whether a tensor is contiguous, to skip a copy or a broadcast. A trace
that takes the general way holds for the other sizes too, with two exceptions: `squeeze` gives another rank,
and a write to a copy does not reach the tensor that eager would have returned in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exporter._support.attributes import replaced
from exporter.frontend import torch_private

_MAY_RETURN_A_VIEW = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"})


class LayoutGuards:
    def __init__(self, shape_env: Any) -> None:
        self._shape_env = shape_env
        self._omitted = shape_env.omitted_guards = {}
        self._versions: list[tuple[Tensor, int]] = []

    def call(self, name: str, operand: Any, call: Callable[[], Any]) -> Any:
        if name.startswith("squeeze"):
            with replaced(self._shape_env, "omitted_guards", None):
                return call()
        result = call()
        if self._omitted and name in _MAY_RETURN_A_VIEW and isinstance(operand, Tensor):
            is_dynamic = any(isinstance(size, torch.SymInt) for size in (*operand.shape, *operand.stride()))
            if (
                is_dynamic
                and result.dtype is operand.dtype
                and not torch_private.share_storage(operand, result)
            ):
                self._versions += [(tensor, torch_private.version_of(tensor)) for tensor in (operand, result)]
        return result

    def restore_if_needed(self) -> None:
        if any(torch_private.version_of(tensor) != version for tensor, version in self._versions):
            for condition in list(self._omitted):
                self._shape_env.evaluate_expr(condition)
