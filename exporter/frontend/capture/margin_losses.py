"""The margin losses. PyTorch's forms for tracing have a gradient on the margin itself, and eager has none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from exporter.frontend.raising import require_indices

aten: Any = torch.ops.aten


def _reduced(losses: Tensor, reduction: int, batched: bool) -> Tensor:
    """The reductions are none, mean and sum."""
    if reduction == 0 and batched:
        return losses
    return losses.mean() if reduction == 1 else losses.sum()


def _multi_margin_loss(
    x: Tensor, target: Tensor, p: Any = 1, margin: Any = 1, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    if p not in (1, 2) or rows.dim() != 2 or target.dim() > 1 or labels.shape[0] != rows.shape[0]:
        raise RuntimeError("multi_margin_loss needs a p of 1 or 2, and one label for each row")
    excess = margin - rows.gather(1, labels) + rows
    excess = torch.where((excess > 0) & (torch.arange(rows.shape[1]) != labels), excess, 0) ** p
    return _reduced(
        (excess if weight is None else excess * weight[labels]).mean(1), reduction, target.dim() > 0
    )


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    rows, labels = torch.atleast_2d(x, target)
    if rows.dim() != 2 or labels.shape != rows.shape:
        raise RuntimeError("multilabel_margin_loss needs labels in the shape of its input")
    require_indices(labels.masked_fill(labels == -1, 0), rows.shape[1])
    listed = (labels < 0).cumsum(1) == 0  # The first negative label ends a row's list.
    labels = labels * listed
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    excess = 1 - rows.gather(1, labels)[:, :, None] + rows[:, None]
    counted = (excess > 0) & listed[:, :, None] & ~is_target[:, None]
    losses = torch.where(counted, excess, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses, reduction, x.dim() > 1), is_target.to(x.dtype).reshape(target.shape)


MARGIN_LOSSES: dict[Any, Any] = {
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
}
