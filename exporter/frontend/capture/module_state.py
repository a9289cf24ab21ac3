"""Puts traced tensors into the user's modules for the length of a trace, and restores them afterwards."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from exporter.artifact.manifest import Role
from exporter.frontend.reach import ABSENT, Link, Reached, Variables, is_library, walk
from exporter.frontend.source_files import is_project_code

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_TABLES = {"_parameters": Role.PARAMETER, "_buffers": Role.BUFFER}
# A longer list or dict outside the modules is taken for a data set, not for state.
_LONGEST_OUTER = 1000


@dataclass
class Place:
    """One item of the model's state: where it is kept, and what it held before the trace."""

    name: str
    role: Role | None  # None outside the modules' own attributes, as for a global or a closure's variable.
    container: Any
    key: Any
    original: Any

    def get(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return ABSENT


@dataclass
class _Snapshot:
    """A list, dict, set or `Variables`, with a copy of what it held before the trace."""

    container: Any
    before: Any
    prefix: str
    role: Role | None
    has_places: bool  # False for a container that is only restored.

    def restore(self) -> None:
        if not isinstance(self.container, Variables):
            self.container.clear()
        (self.container.extend if isinstance(self.container, list) else self.container.update)(self.before)


def reachable_modules(model: object) -> dict[str, torch.nn.Module]:
    """A module's own tree, or the modules that a function names, by path."""
    roots = {"": model} if isinstance(model, torch.nn.Module) else _named_by(model)
    seen: set[torch.nn.Module] = set()
    return {
        path: module
        for name, root in roots.items()
        if isinstance(root, torch.nn.Module)
        for path, module in root.named_modules(seen, name)
    }


def _named_by(model: Any) -> dict[str, object]:
    """In the order of the code. From Python 3.12.8, `inspect.getclosurevars` gives them in hash order."""
    function = inspect.unwrap(model.func if isinstance(model, functools.partial) else model)
    named = {"self": getattr(function, "__self__", function)}
    if inspect.isfunction(function):
        code, variables = function.__code__, Variables(function)
        closure = {name: variables[name] for name in code.co_freevars}
        if all(value is not ABSENT for value in closure.values()):
            scope = function.__globals__
            named |= {name: scope[name] for name in code.co_names if name in scope} | closure
    return named


class ModuleState:
    """Every place where the model may keep a tensor or other state from one call to the next."""

    def __init__(self, model: object) -> None:
        self.modules = reachable_modules(model)
        self.paths = {id(module): path for path, module in self.modules.items()}
        self._snapshots: dict[int, _Snapshot] = {}
        for path, module in self.modules.items():
            for table, role in _TABLES.items():
                self._remember(getattr(module, table), f"{path}." if path else "", role)
        for path, module in self.modules.items():
            self._remember_attributes(vars(module), f"{path}." if path else "")
            for field in _MODULE_FIELDS:  # Submodules and hooks.
                self._remember(vars(module).get(field), "", None, has_places=False)
        roots = [
            Reached(place.original, key=place.name) for place in self.places() if place.role is Role.CONSTANT
        ]
        methods = dict.fromkeys(type(module).forward for module in self.modules.values())
        roots += [Reached(method, key="globals") for method in methods]
        walk([*roots, Reached(model)], self._enter_outer)

    def _remember(self, container: object, prefix: str, role: Role | None, has_places: bool = True) -> bool:
        """False if the container is known already, or is no container."""
        if id(container) in self._snapshots or not isinstance(container, (list, dict, set, Variables)):
            return False
        has_places = has_places and not isinstance(container, set)
        self._snapshots[id(container)] = _Snapshot(container, container.copy(), prefix, role, has_places)
        return True

    def _remember_attributes(self, container: object, prefix: str) -> None:
        if self._remember(container, prefix, Role.CONSTANT) and not isinstance(container, set):
            for key, item in _items(container):
                self._remember_attributes(item, f"{prefix}{key}.")

    def _enter_outer(self, step: Reached) -> bool:
        """Follow the lists, dicts, functions and plain objects of the user's own code."""
        value = step.value
        if isinstance(value, (torch.Tensor, torch.nn.Module)):
            return False
        if step.holder and step.link is Link.ITEM:
            is_remembered = id(step.holder.value) in self._snapshots
            if not is_remembered or step.key in _MODULE_FIELDS:
                return False
        if isinstance(value, Variables):
            return is_project_code(value.code.co_filename) and self._remember(value, step.prefix, None)
        if isinstance(value, (list, dict)) and (len(value) <= _LONGEST_OUTER or step.link is Link.ATTRIBUTES):
            return self._remember(value, step.prefix, None)
        is_plain = isinstance(value, (types.MethodType, types.FunctionType, types.SimpleNamespace))
        return is_plain or _is_project_class(type(value))

    def places(self) -> Iterator[Place]:
        """Every item that is there now or was there before."""
        for snapshot in self._snapshots.values():
            if snapshot.has_places:
                container, old = snapshot.container, dict(_items(snapshot.before))
                for key in {**old, **dict(_items(container))}:
                    yield Place(
                        f"{snapshot.prefix}{key}", snapshot.role, container, key, old.get(key, ABSENT)
                    )

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that the places hold now, under each of their names."""
        held = ((place.name, place.get()) for place in self.places())
        return {name: value for name, value in held if isinstance(value, torch.Tensor)}

    def substitute(self, stand_in: Callable[[Place, Role], torch.Tensor]) -> None:
        """Replace each tensor in the modules' own attributes."""
        for place in list(self.places()):
            if isinstance(place.original, torch.Tensor) and place.role is not None:
                place.container[place.key] = stand_in(place, place.role)

    def restore(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.restore()


def _is_project_class(kind: type) -> bool:
    if is_library(kind):
        return False
    methods = [member for member in vars(kind).values() if isinstance(member, types.FunctionType)]
    return not methods or is_project_code(methods[0].__code__.co_filename)


def _items(container: Any) -> list[tuple[Any, Any]]:
    items = container.copy().items() if isinstance(container, (dict, Variables)) else enumerate(container)
    return [(key, item) for key, item in items if key not in _MODULE_FIELDS]
