"""Walks the objects that a model can reach through containers, attributes, closures and globals."""

from __future__ import annotations

import collections
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from .source_files import is_installed, is_project_code

ABSENT = object()  # The value of an empty closure cell, or of a key that a container lacks.
_ATOMS = (type(None), bool, int, float, str, type, types.ModuleType, torch.dtype)
_LIBRARIES = sys.stdlib_module_names - {"types"} | {"torch", "numpy"}


def is_library(definition: object) -> bool:
    """Whether a class or a function belongs to Python, PyTorch or NumPy."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def is_project_class(kind: type) -> bool:
    """Whether the class is the user's own, and belongs to no installed package."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_library(kind) and (file is None or is_project_code(file))


def forward_of(module: torch.nn.Module) -> object:
    """None for a scripted module, whose code is not Python."""
    return None if isinstance(module, torch.jit.ScriptModule) else type(module).forward


def names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_used(constant)


class Variables:
    """The closure cells and the globals that a function uses, read and written by name."""

    def __init__(self, function: types.FunctionType) -> None:
        self.code = code = function.__code__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        # An installed package keeps its caches and settings in globals, and those are not the model's state.
        used = () if is_installed(code.co_filename) else names_used(code)
        self._names = [*self._cells, *sorted(self._globals.keys() & set(used))]

    def __getitem__(self, name: str) -> object:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # The cell is still empty.
            return ABSENT

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._cells and value is not ABSENT:
            self._cells[name].cell_contents = value
        elif value is not ABSENT:
            self._globals[name] = value

    def items(self) -> list[tuple[str, object]]:
        return [(name, self[name]) for name in self._names]

    def copy(self) -> dict[str, object]:
        return dict(self.items())


class Link(enum.Enum):
    """How an object hangs on its holder."""

    ITEM = enum.auto()  # An element of a container, or one of a function's variables.
    ATTRIBUTES = enum.auto()  # The holder's `__dict__`.
    PART = enum.auto()  # A root, or a part of a callable.


class Reached(NamedTuple):
    value: object
    link: Link = Link.PART
    key: object = ABSENT  # What this step adds to the dotted name, if anything.
    holder: Reached | None = None

    @property
    def prefix(self) -> str:
        """The dotted name of the value, with a final dot."""
        step: Reached | None = self
        prefix = ""
        while step is not None:
            prefix, step = prefix if step.key is ABSENT else f"{step.key}.{prefix}", step.holder
        return prefix


def walk(roots: Iterable[Reached], enter: Callable[[Reached], bool]) -> None:
    """Offer each object to `enter`, depth first, and go inside it if `enter` returns True.

    No object is entered twice. One that was declined is offered again if another path leads to it.
    """
    entered: dict[int, object] = {}  # Holding the objects keeps their ids unique.
    pending = list(roots)[::-1]
    while pending:
        step = pending.pop()
        if id(step.value) not in entered and not isinstance(step.value, _ATOMS) and enter(step):
            entered[id(step.value)] = step.value
            parts = [Reached(*part, step) for part in _parts(step.value) if not isinstance(part[0], _ATOMS)]
            pending += reversed(parts)


def _parts(holder: object) -> Iterator[tuple[object, Link, object]]:
    if isinstance(holder, torch.Tensor):
        return
    if isinstance(holder, (dict, Variables)):
        yield from ((value, Link.ITEM, key) for key, value in holder.items())
    elif isinstance(holder, (list, tuple, collections.deque)):
        yield from ((value, Link.ITEM, index) for index, value in enumerate(holder))
    elif isinstance(holder, types.MethodType):
        yield holder.__func__, Link.PART, ABSENT
        yield holder.__self__, Link.PART, "self"
    elif isinstance(holder, functools.partial):
        yield from ((part, Link.PART, ABSENT) for part in (holder.func, holder.args, holder.keywords))
    elif isinstance(holder, types.FunctionType):
        # functools.wraps can give the user's function the module name of a library.
        if not is_library(holder) or is_project_code(holder.__code__.co_filename):
            yield Variables(holder), Link.PART, ABSENT
            yield holder.__defaults__, Link.PART, ABSENT
        yield getattr(holder, "__wrapped__", None), Link.PART, ABSENT
    elif isinstance(holder, torch.nn.Module):
        yield forward_of(holder), Link.PART, ABSENT
    has_state = isinstance(holder, (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace))
    if has_state or not (isinstance(holder, Variables) or is_library(type(holder))):
        yield getattr(holder, "__dict__", None), Link.ATTRIBUTES, ABSENT
