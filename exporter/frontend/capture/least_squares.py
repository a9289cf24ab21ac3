"""torch.linalg.lstsq through the SVD. PyTorch cannot trace it, so this also gives its results' shapes."""

from __future__ import annotations

import torch
from torch import Tensor


def least_squares(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> list[Tensor]:
    """Eager leaves the residuals out if a matrix lacks full rank. The operator's rule checks for that."""
    driver, (rows, columns) = (driver or "gelsy").lower(), a.shape[-2:]
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    b = b.unsqueeze(-1) if vectors else b
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    epsilon = torch.finfo(a.dtype).eps
    share = epsilon * torch.sym_max(rows, columns) if rcond is None else epsilon if rcond < 0 else rcond
    dropped = values <= values[..., :1] * share
    inverse = 1 / values if driver == "gels" else torch.where(dropped, 0, 1 / values)
    solution = right.mH @ (inverse.unsqueeze(-1) * (left.mH @ b))
    residuals, rank = values.new_empty(0), (~dropped).sum(-1)
    if rows > columns and driver != "gelsy":
        residuals = (a @ solution - b).abs().square().sum(-2)
    return [
        solution.squeeze(-1) if vectors else solution,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else values.new_empty(0),
    ]
