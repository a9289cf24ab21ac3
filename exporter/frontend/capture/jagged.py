"""Jagged nested tensors, as their rows and offsets."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter._support.attributes import replaced
from exporter.frontend import torch_private
from exporter.frontend.raising import require
from exporter.ir import Inexpressible

pytree = torch_private.pytree

# These treat each row by itself, like the operators that PyTorch tags as pointwise.
_ROW_WISE = frozenset((
    "linear", "layer_norm", "rms_norm", "dropout", "embedding", "gelu", "silu", "leaky_relu", "elu",
    "softplus", "to", "float", "double", "half", "bfloat16", "contiguous", "detach", "clone", "matmul",
))  # fmt: skip
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin"}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "gt", "ge", "lt", "le", "neg")


class Jagged:
    """In a trace, stands for a nested tensor of shape [batch, ragged, ...]."""

    is_nested, layout = True, torch.jagged

    def __init__(self, rows: Tensor, offsets: Tensor) -> None:
        self._rows, self._offsets = rows, offsets
        self.dtype, self.device, self.ndim = rows.dtype, rows.device, rows.dim() + 1

    def values(self) -> Tensor:
        return self._rows

    def offsets(self) -> Tensor:
        return self._offsets

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int) -> Any:
        if (axis := dim % self.ndim) == 1:
            raise Inexpressible("the ragged axis of a nested tensor has no size")
        return self._rows.shape[axis - 1] if axis else self._offsets.shape[0] - 1

    def unbind(self) -> tuple[Tensor, ...]:
        return tuple(self._rows[start:end] for start, end in itertools.pairwise(self._offsets.tolist()))

    def to_padded_tensor(self, padding: float, output_size: Sequence[Any] | None = None) -> Tensor:
        lengths = self._offsets.diff()
        if output_size is None:
            longest = lengths.max().item()
            require(longest >= 0, "the offsets decrease")
            require(longest <= self._rows.shape[0], "an offset is past the last row")
        steps = torch.arange(longest if output_size is None else output_size[1])
        rows = torch.where(steps < lengths[:, None], self._offsets[:-1, None] + steps, self._rows.shape[0])
        return torch.cat([self._rows, self._rows.new_full((1, *self._rows.shape[1:]), padding)])[rows]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            raise Inexpressible(f"a nested tensor's {name} cannot be exported")
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__.strip("_").removeprefix("nested_")
        nested = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        first = nested[0]
        if name in ("to_padded_tensor", "unbind"):
            return getattr(first, name)(*args[1:], **kwargs)
        if name in (*_REDUCTIONS, "softmax"):
            return first._along(name, function, *args[1:], **kwargs)
        is_row_wise = name in _ROW_WISE or _is_pointwise(name) or name.removeprefix("r") in _OPERATORS
        if not is_row_wise or any(other._offsets is not first._offsets for other in nested):
            raise Inexpressible(f"{name} cannot take these nested tensors; use .to_padded_tensor() first")

        def as_rows(operand: Any) -> Any:
            if isinstance(operand, cls):
                return operand._rows
            if not isinstance(operand, Tensor) or operand.dim() < first.ndim or name == "embedding":
                return operand
            if name == "matmul" or operand.dim() > first.ndim or operand.shape[1] != 1:
                raise Inexpressible(f"{name} cannot take a nested tensor with a {list(operand.shape)} one")
            return operand[:, 0].expand(first.size(0), *operand.shape[2:])[first._owners()]

        args, kwargs = pytree.tree_map(as_rows, (args, kwargs))
        return cls(function(*args, **kwargs), first._offsets)

    def _owners(self) -> Tensor:
        """The sequence that each row belongs to."""
        return torch.searchsorted(self._offsets[1:-1].long(), torch.arange(self._rows.shape[0]), right=True)

    def _reduced(self, rows: Tensor, how: str) -> Tensor:
        owners = self._owners().reshape(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
        start = rows.new_zeros(self.size(0), *rows.shape[1:])
        return start.scatter_reduce(0, owners, rows, how, include_self=how == "sum")

    def _along(self, name: str, function: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        options = {key: value for key, value in options.items() if value is not None and key != "_stacklevel"}
        axes = [axis % self.ndim for axis in ([dim] if isinstance(dim, int) else dim or ())]
        if dim is None:
            return function(self._rows, **options)
        if min(axes) > 1:
            inner = (dim % self.ndim - 1,) if name == "softmax" else ([axis - 1 for axis in axes], keepdim)
            return Jagged(function(self._rows, *inner, **options), self._offsets)
        if axes != [1] or options:
            raise Inexpressible(f"{name} of a nested tensor takes the ragged axis alone, or later ones")
        if name == "softmax":
            powers = (self._rows - self._reduced(self._rows.detach(), "amax")[self._owners()]).exp()
            return Jagged(powers / self._reduced(powers, "sum")[self._owners()], self._offsets)
        result, lengths = self._reduced(self._rows, _REDUCTIONS[name]), self._offsets.diff()
        if name == "mean":
            result = result / lengths.reshape(-1, *[1] * (result.dim() - 1))
        elif name != "sum":
            require(lengths > 0, f"{name} meets an empty sequence")
        return result[:, None] if keepdim else result


def _operator(name: str, *args: Any) -> Any:
    return Jagged.__torch_function__(getattr(Tensor, name), (), args)


for _name in (f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")):
    if hasattr(Tensor, _name):
        setattr(
            Jagged,
            _name,
            functools.partialmethod(lambda self, name, *rest: _operator(name, self, *rest), _name),
        )


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch_private.OpOverloadPacket) else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _from_jagged(
    values: Tensor, offsets: Any = None, lengths: Any = None, jagged_dim: Any = None, **_: Any
) -> Jagged:
    if (offsets is None) == (lengths is None) or jagged_dim not in (None, 1):
        raise Inexpressible("a nested tensor needs either offsets or lengths, and its second axis ragged")
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) if offsets is None else offsets
    covers = (offsets[0] == 0) & (offsets[-1] == values.shape[0]) & (offsets.diff() >= 0).all()
    require(covers, "the offsets of a nested tensor do not rise from 0 to its number of rows")
    return Jagged(values, offsets)


def _from_list(
    keeps_gradient: bool, parts: Any, dtype: Any = None, *, layout: Any = None, **_: Any
) -> Jagged:
    if layout is not torch.jagged or isinstance(parts, Tensor):
        raise Inexpressible("only a list of tensors with layout=torch.jagged can be nested")
    ends = [0, *itertools.accumulate(part.shape[0] for part in parts)]
    rows = torch.cat(list(parts)).to(dtype or parts[0].dtype)
    offsets = torch.stack([torch.scalar_tensor(end, dtype=torch.int64) for end in ends])
    return Jagged(rows if keeps_gradient else rows.detach(), offsets)


@contextlib.contextmanager
def tracing_jagged() -> Iterator[None]:
    with (
        replaced(torch.nested, "nested_tensor_from_jagged", _from_jagged),
        replaced(torch.nested, "nested_tensor", functools.partial(_from_list, False)),
        replaced(torch.nested, "as_nested_tensor", functools.partial(_from_list, True)),
    ):
        yield
