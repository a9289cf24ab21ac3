"""Reads and writes each kind of mutable Python object as a dict of its items."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import functools
import operator
import pickle
import random
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

Items = dict[Any, Any]

WHOLE = object()  # The key of a store's only item.
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LARGEST_COPY_BYTES = 1 << 26


class Kind(NamedTuple):
    read: Callable[[Any], Items]
    write: Callable[[Any, Items], object]


def is_unchanged(before: Items, now: Items) -> bool:
    """Whether the same objects are under the same keys, in the same order."""
    return len(before) == len(now) and all(
        (key is other_key or (type(key) is type(other_key) is int and key == other_key))
        and (value is other or (type(value) is type(other) is bytes and value == other))
        for (key, value), (other_key, other) in zip(before.items(), now.items(), strict=True)
    )


def _base_of(mapping: Items) -> Any:
    """A subclass's own methods may compute their items, or forbid changes."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _write_dict(mapping: Items, items: Items) -> None:
    base = _base_of(mapping)
    base.clear(mapping)
    for key, value in items.items():
        base.__setitem__(mapping, key, value)


def _collection(base: Any, fill: Callable[[Any, Any], None]) -> Kind:
    def read(holder: Any) -> Items:
        elements = list(base.__iter__(holder))
        return dict(enumerate(sorted(elements, key=hash) if base is set else elements))

    def write(holder: Any, items: Items) -> None:
        base.clear(holder)
        fill(holder, items.values())

    return Kind(read, write)


def _by_key(
    read: Callable[[Any], Items], put: Callable[[Any, Any, Any], object], drop: Callable[[Any, Any], object]
) -> Kind:
    def write(holder: Any, items: Items) -> None:
        now = read(holder)
        for key in now.keys() - items.keys():
            drop(holder, key)
        for key, value in items.items():
            if key not in now or now[key] is not value:
                put(holder, key, value)

    return Kind(read, write)


def _whole(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Kind:
    """For an object whose state is plain data, which is compared as bytes."""
    return Kind(
        lambda holder: {WHOLE: pickle.dumps(get(holder))},
        lambda holder, items: put(holder, pickle.loads(items[WHOLE])),
    )


@dataclass
class Globals:
    """The variables of a module that the model's code names."""

    scope: dict[str, Any]
    names: dict[str, None]


def _read_class(kind: type) -> Items:
    # Python adds special attributes to a class as it goes, such as `__slotnames__` at the first copy.
    return {name: value for name, value in vars(kind).items() if callable(value) or name[:2] != "__"}


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _slot(holder: object, name: str) -> Any:
    kind: type = type(holder)
    return slots_of(kind)[name]


def _read_slots(holder: Any) -> Items:
    items = {}
    kind: type = type(holder)
    for name, slot in slots_of(kind).items():
        with contextlib.suppress(AttributeError):
            items[name] = slot.__get__(holder)
    return items


def _read_cell(cell: types.CellType) -> Items:
    try:
        return {WHOLE: cell.cell_contents}
    except ValueError:
        return {}


def _read_array(values: np.ndarray) -> Items:
    if values.dtype.hasobject:
        return dict(enumerate(values.flat))
    if values.nbytes > _LARGEST_COPY_BYTES:  # Most likely a data set: a change is seen, but not undone.
        return {"checksum": zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data).to_bytes(4)}
    return {WHOLE: values.tobytes()}


def _write_array(values: np.ndarray, items: Items) -> None:
    if WHOLE in items:
        values[...] = np.frombuffer(items[WHOLE], values.dtype).reshape(values.shape)
    elif values.dtype.hasobject:
        for index, value in items.items():
            values.flat[index] = value


def _read_partial(call: functools.partial[Any]) -> Items:
    return {"func": call.func, "args": call.args, "keywords": call.keywords}


_UNSET = object()

DICT = Kind(lambda mapping: dict(_base_of(mapping).items(mapping)), _write_dict)
ATTRIBUTES = Kind(dict.copy, _write_dict)
CLASS = _by_key(_read_class, type.__setattr__, type.__delattr__)
SLOTS = _by_key(
    _read_slots,
    lambda holder, name, value: _slot(holder, name).__set__(holder, value),
    lambda holder, name: _slot(holder, name).__delete__(holder),
)
GLOBALS = _by_key(
    lambda used: {name: used.scope[name] for name in used.names if name in used.scope},
    lambda used, name, value: used.scope.update({name: value}),
    lambda used, name: used.scope.pop(name),
)
CELL = _by_key(
    _read_cell,
    lambda cell, _, value: setattr(cell, "cell_contents", value),
    lambda cell, _: delattr(cell, "cell_contents"),
)
DEFAULTS = _by_key(
    lambda function: {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")},
    setattr,
    delattr,
)
SCRIPT_ATTRIBUTES = _by_key(lambda table: dict(table.items()), operator.setitem, lambda table, key: None)
ARRAY = Kind(_read_array, _write_array)
LIST = _collection(list, list.extend)
DEQUE = _collection(collections.deque, collections.deque.extend)
SET = _collection(set, set.update)
_BUFFER = _whole(lambda data: data[:], lambda data, old: data.__setitem__(slice(None), old))

_KINDS: dict[type, Kind] = {
    dict: DICT,
    list: LIST,
    collections.deque: DEQUE,
    set: SET,
    np.ndarray: ARRAY,
    bytearray: _BUFFER,
    array.array: _BUFFER,
    random.Random: _whole(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _whole(lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: _whole(
        lambda rng: rng.bit_generator.state, lambda rng, state: setattr(rng.bit_generator, "state", state)
    ),
    functools.partial: Kind(
        _read_partial, lambda call, items: call.__setstate__((*items.values(), vars(call)))
    ),
    # A context variable cannot be unset, so only one that has a value is put back.
    contextvars.ContextVar: _by_key(
        lambda variable: {WHOLE: value} if (value := variable.get(_UNSET)) is not _UNSET else {},
        lambda variable, _, value: variable.set(value),
        lambda variable, _: None,
    ),
}


@functools.lru_cache(maxsize=1024)
def kind_of(kind: type) -> Kind | None:
    """How to read the items of the type's instances, apart from their attributes."""
    if issubclass(kind, (random.SystemRandom, np.memmap, torch.Tensor)):
        return None
    return next((_KINDS[base] for base in kind.__mro__ if base in _KINDS), None)
