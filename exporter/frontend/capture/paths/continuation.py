"""Describes all that Python holds at a decision, apart from the values of tensors.

Two decisions with one description go on alike, so one trace of the rest serves both.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import types
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from exporter._support.package import PACKAGE_FOLDER
from exporter.frontend import stores
from exporter.frontend.snapshot import ATOMS, Proxy, Snapshot
from exporter.frontend.tensors import SYMBOLIC

from . import bytecode

_DEEPEST = 8
_GIVEN_BY_NAME = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum, types.CodeType)


def is_followed(code: types.CodeType) -> bool:
    return not code.co_filename.startswith(PACKAGE_FOLDER)


class Turns:
    """Counts the turns of each running `for` loop, whose iterator Python keeps out of sight."""

    def __init__(self) -> None:
        self._counts: dict[FrameType, collections.Counter[bytecode.Span]] = {}
        # The loops over a range whose end is a tensor's value. The graph counts their turns.
        self.counted_in_graph: set[tuple[FrameType, int]] = set()

    def watches(self, code: types.CodeType) -> bool:
        return is_followed(code) and bool(bytecode.for_loops(code))

    def on_line(self, frame: FrameType) -> None:
        counts = self._counts.setdefault(frame, collections.Counter())
        for loop in bytecode.for_loops(frame.f_code):
            counts[loop] = (
                counts[loop] + (frame.f_lasti - loop.first in (0, 2)) if loop.holds(frame.f_lasti) else 0
            )

    def skip_to(self, frame: FrameType, loop: bytecode.Span, turn: int) -> None:
        """For a loop whose paths skip different turns."""
        self._counts.setdefault(frame, collections.Counter())[loop] = turn

    def of(self, frame: FrameType) -> tuple[int, ...]:
        counts = self._counts.get(frame, collections.Counter())
        return tuple(
            counts[loop]
            for loop in bytecode.for_loops(frame.f_code)
            if loop.holds(frame.f_lasti) and (frame, loop.first) not in self.counted_in_graph
        )

    def may_repeat(self, frame: FrameType) -> bool:
        """Whether the frame is in a loop that may come back with nothing changed but tensors."""
        code, offset = frame.f_code, frame.f_lasti
        counted = (loop for loop in bytecode.for_loops(code) if (frame, loop.first) in self.counted_in_graph)
        return any(loop.holds(offset) for loop in (*bytecode.while_loops(code), *counted))


def describe(frames: Sequence[FrameType], turns: Turns, before: Snapshot) -> Hashable:
    """The frames' places and live variables, and what has changed in the objects that `before` recorded."""
    describer = _Describer(turns, before)
    changed = tuple(
        (id(store.holder), describer.of(now, 1))
        for store in before.stores
        if not stores.is_unchanged(store.items, now := store.kind.read(store.holder))
        if describer.of(now, 1) != describer.of(store.items, 1)
    )
    return tuple(describer.frame(frame, 0) for frame in frames), changed


class _Describer:
    def __init__(self, turns: Turns, before: Snapshot) -> None:
        self._turns, self._known = turns, before.spots
        self._open: set[int] = set()

    def frame(self, frame: FrameType, depth: int) -> Hashable:
        live = bytecode.live_variables(frame.f_code, frame.f_lasti)
        variables = {name: value for name, value in frame.f_locals.items() if name in live}
        return frame.f_code, frame.f_lasti, self._turns.of(frame), self.of(variables, depth)

    def of(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if issubclass(kind, Proxy):
            return self.of(value._value, depth)
        if kind in ATOMS or issubclass(kind, (np.generic, range, slice)):
            return kind, repr(value)
        if issubclass(kind, torch.Tensor):
            return torch.Tensor
        if issubclass(kind, SYMBOLIC):
            return kind, None if value.node.hint is None else str(value)
        if id(value) in self._open:
            return "itself"
        if id(value) in self._known or issubclass(kind, _GIVEN_BY_NAME) or depth > _DEEPEST:
            return id(value)
        self._open.add(id(value))
        try:
            return kind.__qualname__, tuple(self._parts(value, depth + 1))
        finally:
            self._open.remove(id(value))

    def _parts(self, value: Any, depth: int) -> Iterator[Hashable]:
        parts: Any
        if isinstance(value, np.ndarray):
            parts = value.shape, value.tobytes()
        elif isinstance(value, dict):
            parts = [part for item in dict.items(value) for part in item]
        elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
            parts = value
        elif isinstance(value, types.FunctionType):
            parts = value.__code__, value.__closure__, value.__defaults__
        elif isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
        elif isinstance(value, types.CellType):
            parts = stores.CELL.read(value).values()
        elif isinstance(value, types.GeneratorType):
            parts = ()
            yield value.gi_frame and self.frame(value.gi_frame, depth)
        else:
            parts = [getattr(value, "__dict__", None), stores.SLOTS.read(value)]
            if not any(parts):  # An object of C, such as an iterator, shows its state only to pickle.
                parts = [id(value)]
                with contextlib.suppress(Exception):
                    parts = value.__reduce__()[1:3]
        yield from (self.of(part, depth) for part in parts)
