"""Stand-ins for the objects that keep their state where a snapshot cannot see it: iterators and caches."""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from exporter.frontend.reach import is_library
from exporter.frontend.snapshot import Snapshot, Spot, is_project_cache, rebuilt
from exporter.ir import Inexpressible


class Counter:
    """An `itertools.count` whose position is an attribute, which can be compared and watched."""

    def __init__(self, position: float, step: float = 1) -> None:
        self.position, self._step = position, step

    def __iter__(self) -> Counter:
        return self

    def __next__(self) -> float:
        position, self.position = self.position, self.position + self._step
        return position


class Sealed:
    """Takes the place of an iterator, whose position can be neither read nor put back."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> Sealed:
        return self

    def __next__(self, *_: object) -> NoReturn:
        raise Inexpressible(
            f"it keeps state in Python ({self._name}), in an iterator that each call advances"
        )

    send = __next__


def is_iterator(value: object) -> bool:
    """A class of the user's own keeps its position in attributes, which are state like any other."""
    kind = type(value)
    if (
        kind is itertools.repeat and operator.length_hint(value, -1) < 0
    ):  # Endless, and so without a position.
        return False
    return hasattr(kind, "__next__") and is_library(kind) and not issubclass(kind, io.IOBase)


def _memoized(cached: Any) -> Callable[..., Any]:
    """The cached function with its results in a dict, so that no traced tensor stays in the user's cache."""
    function, is_typed = cached.__wrapped__, cached.cache_parameters()["typed"]
    cache: dict[Hashable, Any] = {}

    def memoized(*args: Any, **kwargs: Any) -> Any:
        key = (args, *kwargs.items(), is_typed and tuple(map(type, (*args, *kwargs.values()))))
        if key not in cache:
            cache[key] = function(*args, **kwargs)
        return cache[key]

    vars(memoized).update(cache=cache, cache_clear=cache.clear, cache_info=cached.cache_info)
    return functools.update_wrapper(memoized, function)


def _hides_state(value: Any) -> bool:
    return is_iterator(value) or (is_project_cache(value) and not value.cache_info().currsize)


def _stand_in(value: Any, spot: Spot) -> object:
    if type(value) is itertools.count:
        with contextlib.suppress(ValueError):
            return Counter(*ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]"))
    return Sealed(spot.name) if is_iterator(value) else _memoized(value)


def put_stand_ins(snapshot: Snapshot) -> bool:
    """False if nothing needs one. Restoring the snapshot takes them away again."""
    stand_ins = {
        id(value): _stand_in(value, snapshot.spots[id(value)])
        for value in snapshot.objects
        if _hides_state(value)
    }

    def replace(value: Any, spot: Spot | None = None) -> Any:
        return stand_ins[id(value)] if id(value) in stand_ins else rebuilt(value, replace)

    if stand_ins:
        snapshot.restore(replace)
    return bool(stand_ins)
