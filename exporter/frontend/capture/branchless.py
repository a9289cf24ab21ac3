"""Functions whose own code branches on data, written so that one graph can follow them.

Where eager checks the data and raises an error, the graph gets a run-time check.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exporter.frontend import torch_private
from exporter.frontend.raising import require, require_indices

aten: Any = torch.ops.aten


def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _allclose(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(input, other, *args, **kwargs).all().item()


def _gaussian_nll_loss(
    x: Tensor, target: Tensor, var: Any, *, full: bool, eps: float, reduction: str
) -> Tensor:
    if not isinstance(var, Tensor):
        var = torch.full_like(x, var)
    if var.shape != x.shape and var.shape == x.shape[:-1]:
        var = var.unsqueeze(-1)
    require(~(var < 0), "a variance of gaussian_nll_loss is negative")
    floored = var.clone()
    floored.detach().clamp_(min=eps)  # The gradient passes through the floor.
    loss = 0.5 * (floored.log() + (x - target) ** 2 / floored)
    loss = loss + 0.5 * math.log(math.tau) if full else loss
    return {"none": lambda unreduced: unreduced, "mean": torch.mean, "sum": torch.sum}[reduction](loss)


def _linear_cross_entropy(*args: Any, options: Any, **kwargs: Any) -> Tensor:
    """The options only trade time for memory."""
    return functional.linear_cross_entropy(*args, **kwargs)


def _batch_norm(x: Tensor, mean: Any, variance: Any, *args: Any, momentum: Any, **options: Any) -> Tensor:
    """With `momentum=None`, the momentum comes from a count of batches. The operator needs a constant."""
    if not isinstance(momentum, torch.SymFloat) or mean is None or not options["training"]:
        constant = momentum if isinstance(momentum, (int, float)) else 0.0
        return functional.batch_norm(x, mean, variance, *args, momentum=constant, **options)
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = functional.batch_norm(x, *latest, *args, momentum=1.0, **options)
    for running, value in zip((mean, variance), latest, strict=True):
        running.lerp_(value.detach(), torch.scalar_tensor(momentum, dtype=running.dtype))
    return result


def _cov(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    if x.dim() > 2 or x.dtype is torch.bool:
        raise RuntimeError("cov needs numbers in at most two axes")
    x = torch.atleast_2d(x)
    weights = torch.ones(x.shape[1], dtype=x.dtype.to_real())
    for given in (fweights, aweights):
        if given is not None:
            require(given >= 0, "a weight of cov is negative")
            weights = weights * given
    total = weights.sum()
    if fweights is not None or aweights is not None:
        require(total != 0, "the weights of cov add up to zero")
    freedom = total - correction * ((weights * aweights).sum() / total if aweights is not None else 1)
    if aweights is not None and fweights is None and correction == 1 and x.shape[1] == 1:
        freedom = torch.zeros_like(freedom)
    centred = x - (x * weights).sum(1, keepdim=True) / total
    result = centred @ (centred * weights).mH / freedom.masked_fill(freedom <= 0, 0)
    return result.squeeze()


def _combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if x.dim() != 1 or r < 0:
        raise RuntimeError("combinations needs a vector and a count that is not negative")
    if r == 0:
        return x.new_empty(0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return x[torch.tensor(list(choose(range(len(x)), r)), dtype=torch.int64).view(-1, r)]


def _narrow(x: Tensor, dim: int, start: Tensor, length: Any) -> Tensor:
    if start.dim() or start.is_floating_point():
        raise RuntimeError("narrow needs a whole number as its start")
    first = torch.where(start < 0, start + x.shape[dim], start)
    if not isinstance(length, int) or length == 0:  # An empty result reads no element that could be checked.
        require_indices(first, x.shape[dim] + 1)
    return x.index_select(dim, first + torch.arange(length))


def _one_hot(labels: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = labels.max().item() + 1
        torch_private.assume(num_classes > 0)
    require_indices(labels, num_classes)
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()


def _with_checked_levels(quantile: Any) -> Callable[..., Tensor]:
    def call(x: Tensor, levels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        require((levels >= 0) & (levels <= 1), "a level of quantile is not between 0 and 1")
        return torch_private.call_autograd_kernel(quantile, x, levels, *args, **kwargs)

    return call


# Replaced where the model calls them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.equal, Tensor.equal], _equal),
    **dict.fromkeys([torch.allclose, Tensor.allclose], _allclose),
    functional.batch_norm: _batch_norm,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    functional.linear_cross_entropy: _linear_cross_entropy,
}
# Replaced wherever they run.
OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.cov.default: _cov,
    aten.combinations.default: _combinations,
    aten.narrow.Tensor: _narrow,
    aten.one_hot.default: _one_hot,
    **{op: _with_checked_levels(op) for op in (aten.quantile.default, aten.nanquantile.default)},
}
