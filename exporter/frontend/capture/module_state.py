"""Puts traced tensors into the user's modules for the length of a trace, and leaves no mark."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from exporter.artifact.manifest import Role
from exporter.frontend.sandbox import is_library, names_used

from .origins import is_users_file

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TABLES = {"_parameters": Role.PARAMETER, "_buffers": Role.BUFFER}
ABSENT = object()
# The role of what the model's code reaches that is no attribute of a module, such as a global or a closure.
OUTER = "outer"
# A longer container out there is a data set, not state.
_LONGEST_OUTER = 1000


@dataclass
class Place:
    """One item of a module's state: where it is kept, and what it held before the trace."""

    name: str
    role: str
    container: Any
    key: Any
    original: Any

    def get(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return ABSENT


def reachable_modules(model: Any) -> dict[str, torch.nn.Module]:
    """A module's own tree, or the modules that a function names, by path."""
    roots: dict[str, Any] = {"": model}
    if not isinstance(model, torch.nn.Module):
        function = inspect.unwrap(model.func if isinstance(model, functools.partial) else model)
        roots = {"self": getattr(function, "__self__", function)}
        if inspect.isfunction(function):
            with contextlib.suppress(ValueError):  # A closure cell that is still empty.
                named = inspect.getclosurevars(function)
                roots.update({**named.globals, **named.nonlocals})
    seen: set[torch.nn.Module] = set()
    modules = [it.named_modules(seen, name) for name, it in roots.items() if isinstance(it, torch.nn.Module)]
    return {path: module for tree in modules for path, module in tree}


class _Variables(dict[str, Any]):
    """The closure and the globals that a function uses, as one dict that reads and writes them."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        self._names = [*self._cells, *sorted(self._globals.keys() & set(names_used(function.__code__)))]

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # A cell that is still empty.
            return ABSENT

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells and value is not ABSENT:
            self._cells[name].cell_contents = value
        elif value is not ABSENT:
            self._globals[name] = value

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self._names}


def _is_users_own(code: Any) -> bool:
    """An installed package keeps its caches and settings in globals, and those are not the model's state."""
    file = code.co_filename
    return is_users_file(file) and "site-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


class ModuleState:
    def __init__(self, model: Any) -> None:
        self.modules = reachable_modules(model)
        self.paths = {id(module): path for path, module in self.modules.items()}
        self._containers: dict[int, tuple[str, str, Any, Any]] = {}
        for path, module in self.modules.items():
            prefix = f"{path}." if path else ""
            for table, role in _TABLES.items():
                self._remember(prefix, role, getattr(module, table))
        for path, module in self.modules.items():
            self._remember(f"{path}." if path else "", Role.CONSTANT, vars(module))
            for field in _MODULE_FIELDS:  # Submodules and hooks, which are only put back.
                self._remember("", "", vars(module).get(field))
        self._opened: dict[int, Any] = {}
        is_module = isinstance(model, torch.nn.Module)
        attributes = [(it.name, it.original) for it in self.places() if it.role == Role.CONSTANT]
        methods = [("globals", it) for it in dict.fromkeys(type(it).forward for it in self.modules.values())]
        for name, thing in (*attributes, *methods, *([] if is_module else [("", model)])):
            self._open(f"{name}." if name else "", thing)

    def _remember(self, prefix: str, role: str, container: Any) -> None:
        if id(container) in self._containers or not isinstance(container, (list, dict, set)):
            return
        self._containers[id(container)] = prefix, role, container, container.copy()
        if role in (Role.CONSTANT, OUTER) and not isinstance(container, set):
            for key, item in _items(container):
                if role == OUTER:
                    self._open(f"{prefix}{key}.", item)
                else:
                    self._remember(f"{prefix}{key}.", role, item)

    def _open(self, prefix: str, thing: Any) -> None:
        """Remember the state in a container, a function or a plain object of the user's own."""
        if (
            isinstance(thing, (torch.Tensor, torch.nn.Module, type, str, int, float))
            or id(thing) in self._opened
        ):
            return
        self._opened[id(thing)] = thing
        if isinstance(thing, (list, dict)) and len(thing) <= _LONGEST_OUTER:
            self._remember(prefix, OUTER, thing)
        elif isinstance(thing, types.MethodType):
            self._open(prefix, thing.__func__)
            self._open(f"{prefix}self.", thing.__self__)
        elif isinstance(thing, types.FunctionType):
            if _is_users_own(thing.__code__):
                self._remember(prefix, OUTER, _Variables(thing))
            self._open(prefix, getattr(thing, "__wrapped__", None))
        elif isinstance(thing, types.SimpleNamespace) or _is_users_class(type(thing)):
            self._remember(prefix, OUTER, getattr(thing, "__dict__", None))

    def places(self) -> Iterator[Place]:
        """Every item that is there now or was there before."""
        for prefix, role, container, before in self._containers.values():
            if role and not isinstance(container, set):
                old = dict(_items(before))
                for key in {**old, **dict(_items(container))}:
                    yield Place(f"{prefix}{key}", role, container, key, old.get(key, ABSENT))

    def tensors(self) -> dict[str, torch.Tensor]:
        """What the places hold now, under each of their names."""
        return {it.name: tensor for it in self.places() if isinstance(tensor := it.get(), torch.Tensor)}

    def substitute(self, stand_in: Callable[[Place], torch.Tensor]) -> None:
        for place in list(self.places()):
            if isinstance(place.original, torch.Tensor) and place.role != OUTER:
                place.container[place.key] = stand_in(place)

    def restore(self) -> None:
        for _, _, container, before in self._containers.values():
            if isinstance(container, _Variables):
                for name, value in before.items():
                    container[name] = value
            else:
                container.clear()
                container.extend(before) if isinstance(container, list) else container.update(before)


def _is_users_class(kind: type) -> bool:
    methods = [it.__code__ for it in vars(kind).values() if isinstance(it, types.FunctionType)]
    return not is_library(kind) and all(map(_is_users_own, methods[:1]))


def _items(container: Any) -> list[tuple[Any, Any]]:
    items = container.copy().items() if isinstance(container, dict) else enumerate(container)
    return [(key, item) for key, item in items if key not in _MODULE_FIELDS]
