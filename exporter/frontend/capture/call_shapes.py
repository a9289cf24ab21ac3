"""A call into torch without its data, which can be made again on plain tensors, and at a smaller size."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from exporter.frontend import torch_private
from exporter.frontend.tensors import SYMBOLIC

_CONSTANTS = (bool, int, float, complex, str, type(None), type(...))
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_LARGEST_KEPT_SIZE = 4


class Indescribable(Exception):
    """An argument is code or another object, or has a size or a value that depends on data."""


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # The strides, the offset, and a number that operands in one storage share. None means contiguous.
    layout: tuple[tuple[int, ...], int, int] | None = None

    @property
    def extent(self) -> int:
        """How many elements its storage must have."""
        if self.layout is None or 0 in self.shape:
            return math.prod(self.shape)
        strides, offset, _ = self.layout
        return offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))


class _Constant(NamedTuple):
    kind: type  # Keeps 1, 1.0 and True apart.
    value: Any


class _Container(NamedTuple):
    kind: type
    items: tuple[Hashable, ...]


def _example(number: Any) -> Any:
    if not isinstance(number, SYMBOLIC):
        return number
    if (hint := number.node.hint) is None:
        raise Indescribable
    return hint


def example_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(_example, tensor.shape))


def _describe(item: Any, written: Sequence[torch.Tensor]) -> Any:
    if isinstance(item, torch.Tensor):
        if item.layout is not torch.strided or item.is_nested:
            raise Indescribable
        for storage, target in enumerate(written):
            if torch_private.share_storage(item, target):
                layout = tuple(map(_example, item.stride())), _example(item.storage_offset()), storage
                return Operand(item.dtype, example_shape(item), layout)
        return Operand(item.dtype, example_shape(item))
    if isinstance(item, (list, tuple, slice)):
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else item
        kind = tuple if isinstance(item, tuple) else type(item)
        return _Container(kind, tuple(_describe(part, written) for part in parts))
    if type(value := _example(item)) not in _CONSTANTS:
        raise Indescribable
    return _Constant(type(value), value)


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, _Container):
        for part in item.items:
            yield from _leaves(part)
    else:
        yield item


def _resized(item: Any, sizes: Mapping[int, int]) -> Any:
    if isinstance(item, _Container):
        return _Container(item.kind, tuple(_resized(part, sizes) for part in item.items))
    if isinstance(item, Operand):
        return Operand(item.dtype, tuple(sizes.get(size, size) for size in item.shape))
    return _Constant(int, sizes.get(item.value, item.value)) if item.kind is int else item


def _build(item: Any, tensor_for: Callable[[Operand], torch.Tensor]) -> Any:
    if isinstance(item, _Container):
        parts = [_build(part, tensor_for) for part in item.items]
        return slice(*parts) if item.kind is slice else tuple(parts) if item.kind is tuple else parts
    return tensor_for(item) if isinstance(item, Operand) else item.value


class CallShape(NamedTuple):
    function: Callable[..., Any]
    arguments: _Container  # The positional ones, then the values of the keywords.
    keywords: tuple[str, ...]
    autocast: torch.dtype | None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: Sequence[torch.Tensor] = (),
    ) -> CallShape:
        """Dynamic sizes get the example's values. Operands in a storage of `written` keep their layout."""
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(function, _describe((*args, *kwargs.values()), written), tuple(kwargs), autocast)

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in _leaves(self.arguments) if isinstance(leaf, Operand)]

    @property
    def may_overlap(self) -> bool:
        """Whether a written element may be another element too, of the same operand or of a second one."""
        layouts = [operand.layout for operand in self.operands if operand.layout]
        return len({layout[2] for layout in layouts}) < len(layouts) or any(0 in each[0] for each in layouts)

    def shrunk(self) -> CallShape:
        """With small sizes that compare as the real ones do. An integer that equals a size follows it."""
        large = sorted({size for each in self.operands for size in each.shape if size > _LARGEST_KEPT_SIZE})
        sizes = {size: small for small, size in enumerate(large, _LARGEST_KEPT_SIZE + 1)}
        return self._replace(arguments=_resized(self.arguments, sizes))

    def run(self, device: str, fill: int) -> Any:
        """Make the call, on tensors that have `fill` in every element."""
        storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

        def tensor_for(operand: Operand) -> torch.Tensor:
            if operand.layout is None:
                return torch.full(operand.shape, fill, dtype=operand.dtype, device=device)
            strides, offset, storage = operand.layout
            if (key := (storage, operand.dtype)) not in storages:
                length = max(each.extent for each in self.operands if each.layout)
                storages[key] = torch.empty(length, dtype=operand.dtype, device=device)
            return storages[key].as_strided(operand.shape, strides, offset).fill_(fill)

        values = _build(self.arguments, tensor_for)
        count = len(values) - len(self.keywords)
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            return self.function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))
