"""A log of a model's calls into torch, by which two traces can be shown to have taken the same path."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from exporter.frontend.tensors import SYMBOLIC
from exporter.ir import Origin

# Gives the values of a symbolic number at each of some sizes.
Values = Callable[[Any], list[Any]]


class _Tensor(NamedTuple):
    # The calls that have returned the tensor. At size 1, `contiguous` and its kin return their operand.
    makers: frozenset[object]
    rank: int


class CallLog:
    def __init__(self) -> None:
        self.entries: list[tuple[Origin, Any]] = []
        self._makers: dict[int, tuple[set[object], torch.Tensor]] = {}

    def name_tensors(self, tensors: Iterable[torch.Tensor], maker: object = "input") -> None:
        for place, tensor in enumerate(tensors):
            self._makers.setdefault(id(tensor), (set(), tensor))[0].add((maker, place))

    def note(self, origin: Origin, name: str, arguments: Any, result: Any) -> None:
        given = self._describe(arguments)
        results = result if isinstance(result, (list, tuple)) else [result]
        self.name_tensors((each for each in results if isinstance(each, torch.Tensor)), len(self.entries))
        self.entries.append((origin, (name, given, self._describe(result))))

    def _describe(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) not in self._makers:
                self.name_tensors([item], ("first used by", len(self.entries)))
            return _Tensor(frozenset(self._makers[id(item)][0]), item.dim())
        if isinstance(item, slice):
            item = (item.start, item.stop, item.step)
        if isinstance(item, dict):
            item = tuple(item.items())
        if isinstance(item, (list, tuple)):
            return tuple(map(self._describe, item))
        return None if callable(item) else item

    def first_difference(self, other: CallLog, ours: Values, theirs: Values) -> Origin | None:
        """Numbers must agree at all the sizes for which the two functions give values."""

        def spelled(item: Any, values_of: Values) -> Iterator[str]:
            values = values_of(item) if isinstance(item, SYMBOLIC) else itertools.repeat(item)
            return (f"{value:.12g}" if isinstance(value, float) else repr(value) for value in values)

        def is_same(one: Any, two: Any) -> bool:
            if isinstance(one, _Tensor) and isinstance(two, _Tensor):
                return one.rank == two.rank and not one.makers.isdisjoint(two.makers)
            if type(one) is tuple and type(two) is tuple:
                return len(one) == len(two) and all(map(is_same, one, two))
            count = None if isinstance(one, SYMBOLIC) or isinstance(two, SYMBOLIC) else 1
            return all(itertools.islice(map(operator.eq, spelled(one, ours), spelled(two, theirs)), count))

        for one, two in itertools.zip_longest(self.entries, other.entries, fillvalue=(Origin(), ())):
            if not is_same(one[1], two[1]):
                return two[0] if two[0].file else one[0]
        return None
