"""Where PyTorch leaves part of a result open, the same call reduced to the part that it specifies.

Each form takes the operator, then the operator's own arguments. A sample is judged in this form only when
its plain result differs from eager's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Any]


def _picked(x: Tensor, indices: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The elements that the indices name, and how many are named twice."""
    x, indices = torch.atleast_1d(x, indices)
    return x.gather(dim, indices), (indices.sort(dim=dim, stable=True).values.diff(dim=dim) == 0).sum()


def _sort(op: Operator, x: Tensor, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    result = op(x, dim=dim, descending=descending, **options)
    if options.get("stable"):
        return result
    if isinstance(result, Tensor):
        return _picked(x, result, dim)
    return result.values, _picked(x, result.indices, dim)


def _topk(op: Operator, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = op(x, k, dim, largest, sorted)
    picked, repeats = _picked(x, indices, dim)
    return [tensor if sorted else tensor.sort(dim).values for tensor in (values, picked)], repeats


def _sharing_gradient(x: Tensor, value: Tensor, dim: int) -> Tensor:
    """The same numbers. The elements that equal the value share their gradients evenly."""
    tied = (x == value.detach()) & x.isfinite()
    nothing = torch.where(tied, x - x.detach(), 0).sum(dim, keepdim=True) / tied.sum(dim, keepdim=True).clamp(
        min=1
    )
    return torch.where(tied, x.detach() + nothing, x)


def _one_of(op: Operator, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if x.requires_grad and x.ndim and not isinstance(op(x) if dim is None else op(x, dim), Tensor):
        axis = -1 if dim is None else dim
        x = _sharing_gradient(x, op(x, axis, True).values, axis)
    result = op(x) if dim is None else op(x, dim, keepdim)
    if isinstance(result, Tensor) or not x.ndim:
        return result
    dim = -1 if dim is None else dim
    return result.values, x.gather(dim, result.indices if keepdim else result.indices.unsqueeze(dim))


def _kthvalue(op: Operator, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _one_of(lambda x, *rest: op(x, k, *rest), x, dim, keepdim)


def _gram(columns: Tensor) -> Tensor:
    # Detached: it is constant, so its gradient would be pure noise.
    return (columns.mH @ columns).detach()


def _svd(op: Operator, x: Tensor, **options: Any) -> Any:
    u, s, v = op(x, **options)
    v = v if op is torch.svd else v.mH
    k = s.shape[-1]
    return s, (u[..., :k] * s.unsqueeze(-2)) @ v[..., :k].mH, _gram(u), _gram(v)


def _eigh(op: Operator, x: Tensor, **options: Any) -> Any:
    values, vectors = op(x, **options)
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, _gram(vectors)


def _eigvals(op: Operator, x: Tensor) -> Any:
    values = op(x)
    return values.real.sort().values, values.imag.sort().values, (values.real * values.imag).sort().values


def _eig(op: Operator, x: Tensor) -> Any:
    values, vectors = op(x)
    rebuilt = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return _eigvals(lambda _: values, x), rebuilt, _gram(vectors).diagonal(dim1=-2, dim2=-1)


def _qr(op: Operator, x: Tensor, *args: Any, **options: Any) -> Any:
    q, r = op(x, *args, **options)
    return (r.abs(), q @ r, _gram(q)) if q.numel() else (q, r.abs(), r.mH @ r)


def _written_once(result: Tensor, writes: Tensor) -> Tensor:
    return result.masked_fill(writes > 1, 0)


def _scatter(op: Operator, x: Tensor, dim: int, index: Tensor, source: Any, **options: Any) -> Any:
    result = op(x, dim, index, source, **options)
    if options.get("reduce") or not isinstance(source, Tensor):
        return result
    return _written_once(result, torch.zeros(x.shape).scatter_add(dim, index, torch.ones(index.shape)))


def _index_put(op: Operator, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    result = op(x, indices, values, accumulate)
    if accumulate:
        return result
    return _written_once(result, op(torch.zeros(x.shape), indices, torch.ones(()), True))


def _put(op: Operator, x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Any:
    result = op(x, index, values, accumulate)
    if accumulate:
        return result
    return _written_once(result, op(torch.zeros(x.shape), index, torch.ones(values.shape), True))


def _index_copy(op: Operator, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    writes = torch.zeros(x.shape).index_add(dim, index, torch.ones(source.shape))
    return _written_once(op(x, dim, index, source), writes)


SPECIFIED: dict[str, Operator] = {
    "argsort": _sort,
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": _one_of,
    "nanmedian": _one_of,
    "mode": _one_of,
    "svd": _svd,
    "linalg.svd": _svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
    "qr": _qr,
    "linalg.qr": _qr,
    "scatter": _scatter,
    "index_put": _index_put,
    "put": _put,
    "index_copy": _index_copy,
}
