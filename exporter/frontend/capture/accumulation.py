"""Gradient accumulation: each call adds its gradients up, and every so many calls the optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from exporter.frontend.tensors import untouched_zeros

PREFIX = "accumulation."
COUNT_NAME = f"{PREFIX}count"


def total_name(parameter: str) -> str:
    return f"{PREFIX}grad.{parameter}"


class Accumulator:
    """For one call, on traced or real tensors. `state` gives a tensor of the state, which starts as zeros."""

    def __init__(
        self, calls: int, names: Mapping[Tensor, str], state: Callable[[str, Tensor | None], Tensor]
    ) -> None:
        self._calls, self._names, self._state = calls, names, state
        count = state(COUNT_NAME, None) + 1
        self.is_last = count >= calls
        self.updates = {COUNT_NAME: torch.where(self.is_last, 0, count)}

    def add_gradients(self) -> None:
        """Each parameter's gradient becomes its share of the mean, plus the shares of the earlier calls."""
        for parameter, name in self._names.items():
            if parameter.grad is not None:
                parameter.grad = self._state(total_name(name), parameter) + parameter.grad / self._calls
                self.updates[total_name(name)] = torch.where(self.is_last, 0, parameter.grad)


def initial_state(parameter: Tensor | None) -> Tensor:
    if parameter is None:
        return torch.zeros((), dtype=torch.int32)
    return untouched_zeros(parameter.shape, parameter.dtype, parameter.is_meta)
