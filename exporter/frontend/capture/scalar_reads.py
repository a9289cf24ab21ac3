"""Stand-ins for the methods that would ask a traced scalar for its value. These keep it symbolic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private

from .packed import packing_of

_MASKS = (torch.bool, torch.uint8)
_LONGEST_LIST = 1024


def _as_number(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*map(_as_number, (item.start, item.stop, item.step)))
    is_scalar = isinstance(item, Tensor) and torch_private.is_functional(item) and not item.dim()
    is_integer = is_scalar and not (item.dtype in _MASKS or item.is_floating_point() or item.is_complex())
    return item.item() if is_integer else item


def _axes_taken(item: Any) -> int:
    if isinstance(item, (list, tuple)):
        item = torch.as_tensor(item)
    if isinstance(item, Tensor):
        return item.dim() if item.dtype in _MASKS else 1
    if hasattr(item, "__array__") and item.dtype in ("bool", "uint8"):
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _select_by_data(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """Applies the integers of a key that are symbolic, and gives the rest of the key."""
    rest = [*map(_as_number, key if isinstance(key, tuple) else [key])]
    for place, item in reversed(list(enumerate(rest))):
        if isinstance(item, torch.SymInt):
            if any(entry is Ellipsis for entry in rest[:place]):
                x = x.select(-sum(map(_axes_taken, rest[place:])), item)
            else:
                x = x.select(sum(map(_axes_taken, rest[:place])), item)
            del rest[place]
    return x, tuple(rest) if isinstance(key, tuple) or not rest else rest[0]


def _get_item(x: Tensor, key: Any) -> Any:
    if (packing := packing_of(x)) and type(key) is int and key == 0:
        return packing.lengths.shape[0]  # How a recurrent layer learns its batch size.
    return Tensor.__getitem__(*_select_by_data(x, key))


def _set_item(x: Tensor, key: Any, value: Any) -> None:
    part, key = _select_by_data(x, key)
    part[key] = value


def _to_list(x: Tensor) -> Any:
    if x.numel() > _LONGEST_LIST:
        return x.tolist()
    return [_to_list(row) for row in x.unbind()] if x.dim() else x.item()


# The functions that take sizes, each with the number of leading arguments that are not sizes.
_TAKE_SIZES = {
    **{getattr(torch, name): 0 for name in ("zeros", "ones", "empty", "rand", "randn", "eye", "arange")},
    **{
        getattr(owner, name): 1
        for name in (
            "view", "reshape", "expand", "repeat", "tile", "split", "topk", "new_zeros", "new_ones",
            "new_empty", "unflatten", "pad", "one_hot",
        )
        for owner in (torch, Tensor, torch.nn.functional)
        if hasattr(owner, name)
    },
}  # fmt: skip


def with_sizes_as_numbers(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """PyTorch accepts an integer tensor as a size, and reads its value at once."""

    def converted(item: Any) -> Any:
        return type(item)(map(converted, item)) if type(item) in (list, tuple) else _as_number(item)

    if function in (torch.full, Tensor.new_full):
        at = int(function is Tensor.new_full)
        return (*args[:at], *converted(args[at : at + 1]), *args[at + 1 :]), kwargs
    if (first := _TAKE_SIZES.get(function)) is None:
        return args, kwargs
    named = {
        key: value if key in ("input", "tensor", "out") else converted(value) for key, value in kwargs.items()
    }
    return (*args[:first], *converted(args[first:])), named


SCALAR_READS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    Tensor.tolist: _to_list,
}
