"""Sparse matrices, as their indices and values.

In a trace, a sparse tensor is a dense one whose parts are on record. A product reads only the parts, so the
dense tensor is computed only if the model asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exporter.frontend import torch_private
from exporter.ir import Inexpressible

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_PRODUCTS = frozenset({"mm", "spmm", "matmul", "__matmul__", "_sparse_mm", "mv", "dsmm"})
_PROPERTIES = frozenset(
    {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "__len__", "requires_grad"}
)
# These map zero to zero.
_ON_VALUES = frozenset(
    {"to", "float", "double", "half", "bfloat16", "type_as", "cpu", "clone", "detach", "neg", "abs"}
)
_CONVERSIONS = dict(
    zip(("to_sparse_coo", "to_sparse_csr", "to_sparse_csc"), _SPARSE, strict=True), to_sparse=torch.sparse_coo
)


def is_fixed_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _SPARSE and not tensor.requires_grad


class _Parts(NamedTuple):
    dense: Tensor
    indices: Tensor
    values: Tensor
    layout: torch.layout = torch.sparse_coo
    is_coalesced: bool = False
    # Whether eager holds these same parts. A trace does not sort them or merge duplicates.
    is_as_in_eager: bool = True


class SparseTensors:
    def __init__(self) -> None:
        self._parts: dict[int, _Parts] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def holds(self, value: object) -> bool:
        return id(value) in self._parts

    def _made(self, indices: Tensor, values: Tensor, shape: Sequence[Any], *state: Any) -> Tensor:
        dense = values.new_zeros(shape).index_put(indices.unbind(), values, accumulate=True)
        self._parts[id(dense)] = _Parts(dense, indices, values, *state)
        return dense

    def stand_in(self, real: Tensor, adopt: Callable[[Tensor, str], Tensor]) -> Tensor:
        if id(real) not in self._stand_ins:
            indices, values, is_coalesced = torch_private.sparse_parts(real)
            state = real.layout, is_coalesced, real.layout is torch.sparse_coo
            with torch.no_grad():
                made = self._made(adopt(indices, "indices"), adopt(values, "values"), real.shape, *state)
            self._stand_ins[id(real)] = real, made
        return self._stand_ins[id(real)][1]

    def is_involved(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if function is torch.sparse_coo_tensor or getattr(function, "__name__", "") in _CONVERSIONS:
            return True
        return bool(self._parts) and any(map(self.holds, torch_private.pytree.tree_leaves((args, kwargs))))

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if function is torch.sparse_coo_tensor:
            return self._from_coordinates(*args, **kwargs)
        result = NotImplemented
        if name in _PRODUCTS and len(args) == 2 and not kwargs:
            result = self._product(*args)
        elif name in ("addmm", "_sparse_addmm") and not self.holds(args[0]):
            result = kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * self._product(*args[1:])
        elif name in _CONVERSIONS and len(args) == 1 and not kwargs:
            result = self._converted(args[0], _CONVERSIONS[name])
        elif args and self.holds(args[0]):
            result = self._method(name, function, self._parts[id(args[0])], args[1:], kwargs)
        if result is NotImplemented:
            raise Inexpressible(f"{name} cannot take a sparse tensor; a product can, and so can .to_dense()")
        return result

    def _from_coordinates(
        self, indices: Any, values: Any, size: Any = None, dtype: Any = None, **_: Any
    ) -> Tensor:
        indices, values = torch.as_tensor(indices).long(), torch.as_tensor(values, dtype=dtype)
        if size is None:
            raise Inexpressible("sparse_coo_tensor needs its size to be given")
        return self._made(indices, values, size)

    def _converted(self, x: Tensor, layout: torch.layout) -> Tensor:
        if (parts := self._parts.get(id(x))) is not None:
            return x if parts.layout is layout else self._made(*parts[1:3], x.shape, layout, True, False)
        indices = x.nonzero().t()
        return self._made(indices, x[indices.unbind()], x.shape, layout, True, layout is torch.sparse_coo)

    def _product(self, left: Tensor, right: Tensor) -> Any:
        if self.holds(left) == self.holds(right) or max(left.dim(), right.dim()) > 2:
            return NotImplemented
        is_left = self.holds(left)
        sparse, dense = (self._parts[id(left)], right) if is_left else (self._parts[id(right)], left.t())
        if sparse.indices.shape[0] != 2 or left.shape[-1] != right.shape[0]:
            raise RuntimeError(f"cannot multiply {list(left.shape)} by {list(right.shape)}")
        rows, inner = sparse.indices.unbind()[:: 1 if is_left else -1]
        terms = dense.index_select(0, inner) * sparse.values.reshape(-1, *[1] * (dense.dim() - 1))
        result = terms.new_zeros(sparse.dense.shape[int(not is_left)], *dense.shape[1:]).index_add(
            0, rows, terms
        )
        return result if is_left else result.t().contiguous()

    def _method(self, name: str, function: Any, parts: _Parts, args: Sequence[Any], kwargs: Any) -> Any:
        dense, indices, values, layout, is_coalesced, is_as_in_eager = parts
        is_scaling = name in ("mul", "__mul__", "__rmul__", "div", "__truediv__") and isinstance(
            args[0], (int, float)
        )
        if name in _PROPERTIES:
            return function(dense, *args, **kwargs)
        if name in _ON_VALUES or is_scaling:
            return self._made(indices, function(values, *args, **kwargs), dense.shape, *parts[3:])
        if name in ("t", "T", "mT") or (name == "transpose" and dense.dim() == 2 and (args[0] - args[1]) % 2):
            return self._made(indices.flip(0), values, dense.shape[::-1], layout, False, is_as_in_eager)
        if name == "coalesce":
            return dense if is_coalesced else self._made(indices, values, dense.shape, layout, True, False)
        if name.lstrip("_") in ("indices", "values") and is_as_in_eager and (is_coalesced or name[0] == "_"):
            return indices if name.endswith("indices") else values
        if name == "to_dense" and not args and not kwargs:
            return dense.clone()
        known = {"layout": layout, "is_sparse": layout is torch.sparse_coo, "is_coalesced": is_coalesced}
        return known.get(name, NotImplemented)
