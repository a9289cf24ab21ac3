"""Seeded data. A generated model file carries a copy of each function here that it uses."""

from __future__ import annotations

import torch
from torch import nn


def normal(shape: tuple, scale: float, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def uniform(shape: tuple, low: float, high: float, seed: int) -> torch.Tensor:
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(seed))


def integers(shape: tuple, low: int, high: int, seed: int) -> torch.Tensor:
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(seed))


def among(shape: tuple, values: list, seed: int) -> torch.Tensor:
    chosen = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(seed))
    return torch.tensor(values)[chosen]


def distinct(shape: tuple, axis: int, below: int, seed: int) -> torch.Tensor:
    """Indices that do not repeat along an axis."""
    keys = torch.rand(*shape[:axis], below, *shape[axis + 1 :], generator=torch.Generator().manual_seed(seed))
    return keys.argsort(axis).narrow(axis, 0, shape[axis]).contiguous()


def seeded(layer: nn.Module, seed: int) -> nn.Module:
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            low, high = (0.2, 2.0) if name.endswith("running_var") else (-0.8, 0.8)
            tensor.uniform_(low, high, generator=generator)
    return layer


def spoiled(inputs: tuple, which: int, place: int | slice, value: float) -> tuple:
    """The inputs, with `value` at a place in the flattened elements of one of them."""
    tensor = inputs[which].clone()
    tensor.view(-1)[place] = value
    return (*inputs[:which], tensor, *inputs[which + 1 :])


HELPERS = (normal, uniform, integers, among, distinct, seeded, spoiled)
