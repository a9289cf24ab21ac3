"""Eager PyTorch, deciding what PyTorch leaves open in the way that exported programs do.

Each result is eager's own, reordered or rotated within what is unspecified. So a program that agrees with
this run is right, and a fault in a lowering cannot make it agree.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exporter import ir
from exporter.frontend.lowering.matrices import jacobi
from exporter.frontend.tensors import to_array, to_tensor

from .arithmetic import EagerMode

aten = torch.ops.aten
Results = tuple[Tensor, ...]
# Eigenvalues count as repeated when they are within this many roundings of the largest.
_REPEATED = 16


def _stable(x: Tensor, dim: int, descending: bool = False) -> Results:
    return tuple(aten.sort.stable(x, stable=True, dim=dim, descending=descending))


def _sort(found: Results, x: Tensor, dim: int = -1, descending: bool = False, **_: object) -> Results:
    return _stable(x, dim, descending)


def _topk(
    found: Results, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Results:
    return tuple(part.narrow(dim, 0, k) for part in _stable(x, dim, largest))


def _kthvalue(found: Results, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Results:
    return tuple(part.narrow(dim, k - 1, 1) for part in _stable(x, dim))


def _nanmedian(found: Results, x: Tensor, dim: int, keepdim: bool = False) -> Results:
    place = ((x == x).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return tuple(part.gather(dim, place) for part in _stable(x, dim))


def _median(found: Results, x: Tensor, dim: int, keepdim: bool = False) -> Results:
    numbers = (x == x).sum(dim, keepdim=True)
    place = torch.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2)
    return tuple(part.gather(dim, place) for part in _stable(x, dim))


def _mode(found: Results, x: Tensor, dim: int = -1, keepdim: bool = False) -> Results:
    is_mode = x == (found[0] if keepdim else found[0].unsqueeze(dim))
    last = x.shape[dim] - 1 - is_mode.flip(dim).byte().argmax(dim, keepdim=keepdim)
    return found[0], torch.where(found[0] == found[0], last, found[1])


def _interpreted(function: Callable[[ir.Value], list[ir.Value]], a: Tensor) -> list[Tensor]:
    array = to_array(a.contiguous())
    graph = ir.build(function, [ir.TensorType(array.shape, ir.DType.of(array.dtype))])
    return [to_tensor(result) for result in ir.interpret(graph, [array])]


def _groups(values: Tensor) -> Tensor:
    """Numbers the sorted values. Those that repeat share a number."""
    closest = _REPEATED * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)
    return (values.diff(prepend=values[..., :1]).abs() > closest).cumsum(-1)


def _rotation(vectors: Tensor, wanted: Tensor, groups: Tensor) -> Tensor:
    """The orthogonal matrix that takes the columns nearest to `wanted`, and mixes only those of one group."""
    same_group = groups[..., :, None] == groups[..., None, :]
    left, overlaps, right = torch.linalg.svd((vectors.mT @ wanted).nan_to_num(0, 0, 0) * same_group)
    # Where `wanted` spans other spaces, there is no nearest rotation.
    fits = overlaps[..., -1, None, None] > 0.5
    return torch.where(fits, (left @ right) * same_group, torch.eye(groups.shape[-1], dtype=vectors.dtype))


def _eigh(found: Results, a: Tensor, UPLO: str = "L", compute_v: bool = True) -> Results:
    values, vectors = found
    if not compute_v or a.is_complex():
        return found
    _, wanted = _interpreted(jacobi.eigh, a.mT if UPLO.upper() == "U" else a)
    return values, vectors @ _rotation(vectors, wanted, _groups(values))


def _svd(
    found: Results, a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: object
) -> Results:
    left, values, right = found
    if not compute_uv or a.is_complex():
        return found
    if a.shape[-2] < a.shape[-1]:
        right, values, left = _svd((right.mT, values, left.mT), a.mT)
        return left.mT, values, right.mT
    count, width = values.shape[-1], left.shape[-1]
    wanted_left, wanted_right = _interpreted(lambda matrix: jacobi.svd(matrix, width), a)[1:]
    groups = _groups(torch.nn.functional.pad(values, (0, width - count + 1)))
    turn_right = _rotation(right.mT, wanted_right, groups[..., :count])
    # The two vectors of a value turn together, unless the value is zero.
    is_zero = (groups == groups[..., -1:])[..., None, :width]
    together = torch.nn.functional.pad(turn_right, (0, width - count) * 2)
    turn_left = torch.where(is_zero, _rotation(left, wanted_left, groups[..., :width]), together)
    return left @ turn_left, values, (right.mT @ turn_right).mT


_CHOICES: dict[object, tuple[Callable[..., Results], str]] = {
    aten.sort.default: (_sort, "the order of ties in sort"),
    aten.sort.stable: (_sort, "the order of ties in sort"),
    aten.topk.default: (_topk, "the order of ties, and of unsorted results, in topk"),
    aten.kthvalue.default: (_kthvalue, "which of several ties kthvalue names"),
    aten.median.dim: (_median, "which of several ties median names"),
    aten.nanmedian.dim: (_nanmedian, "which of several ties nanmedian names"),
    aten.mode.default: (_mode, "which of several ties mode names"),
    aten._linalg_eigh.default: (_eigh, "the signs and the basis of the eigenvectors of eigh"),
    aten._linalg_svd.default: (_svd, "the signs and the basis of the singular vectors of svd"),
}


class ExportedChoices(EagerMode):
    """`differing` describes each open choice that eager has made in another way, in the order met."""

    def __init__(self) -> None:
        super().__init__()
        self.differing: list[str] = []

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        found = op(*args, **kwargs)
        if op not in _CHOICES or args[0].numel() < 2:
            return found
        choose, description = _CHOICES[op]
        for own, chosen in zip(found, choose(tuple(found), *args, **kwargs), strict=True):
            chosen = chosen.reshape(own.shape)
            if not torch.allclose(own, chosen, rtol=0, atol=0, equal_nan=True):
                own.copy_(chosen)
                if description not in self.differing:
                    self.differing.append(description)
        return found
