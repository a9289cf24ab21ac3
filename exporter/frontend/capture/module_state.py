"""Finds and names the places where a model keeps its tensors."""

from __future__ import annotations

import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any

import torch

from exporter.artifact.manifest import Role
from exporter.frontend.methods import Method, module_of
from exporter.frontend.reach import (
    ABSENT,
    Link,
    Reached,
    Variables,
    forward_of,
    is_library,
    is_project_class,
    walk,
)
from exporter.frontend.source_files import is_project_code
from exporter.frontend.torch_private import has_script_attributes
from exporter.frontend.wrappers import is_wrapper, parts_of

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
class _Holder:
    """A list, a dict or `Variables`."""

    container: Any
    prefix: str
    role: Role | None


def reachable_modules(model: object) -> dict[str, torch.nn.Module]:
    """A module's own tree, or the modules that a function names, by path."""
    roots = _named_by(model) if (owner := module_of(model)) is None else {"": owner}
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
        self._holders: dict[int, _Holder] = {}
        for path, module in self.modules.items():
            for table, role in _TABLES.items():
                self._remember(getattr(module, table), f"{path}." if path else "", role)
        for path, module in self.modules.items():
            self._remember_attributes(vars(module), f"{path}." if path else "")
        roots = [
            Reached(place.original, key=place.name) for place in self._places() if place.role is Role.CONSTANT
        ]
        methods = list(dict.fromkeys(forward_of(module) for module in self.modules.values()))
        if isinstance(model, Method):
            roots += [Reached(value, key=name) for name, value in model.held.items()]
            methods.append(getattr(model.function, "__func__", model.function))
        named = [Reached(method, key="globals") for method in methods]
        walk([*roots, *named, *([] if isinstance(model, Method) else [Reached(model)])], self._enter_outer)
        # After the user's own objects, which have the first claim to a tensor's name.
        walk(roots, self._enter_package_object)

    def _remember(self, container: object, prefix: str, role: Role | None) -> bool:
        """False if the container is known already, or is no container."""
        is_container = isinstance(container, (list, dict, Variables)) or has_script_attributes(container)
        if id(container) in self._holders or not is_container:
            return False
        self._holders[id(container)] = _Holder(container, prefix, role)
        return True

    def _remember_attributes(self, container: object, prefix: str) -> None:
        if self._remember(container, prefix, Role.CONSTANT):
            for key, item in _items(container):
                self._remember_attributes(item, f"{prefix}{key}.")

    def _enter_outer(self, step: Reached) -> bool:
        """Follow the lists, dicts, functions and plain objects of the user's own code."""
        value = step.value
        if isinstance(value, (torch.Tensor, torch.nn.Module)):
            return False
        if step.holder and step.link is Link.ITEM:
            is_remembered = id(step.holder.value) in self._holders
            if not is_remembered or step.key in _MODULE_FIELDS:
                return False
        if isinstance(value, Variables):
            return is_project_code(value.code.co_filename) and self._remember(value, step.prefix, None)
        if isinstance(value, (list, dict)) and (len(value) <= _LONGEST_OUTER or step.link is Link.ATTRIBUTES):
            return self._remember(value, step.prefix, None)
        is_plain = isinstance(value, (types.MethodType, types.FunctionType, types.SimpleNamespace))
        return is_plain or is_project_class(type(value))

    def _enter_package_object(self, step: Reached) -> bool:
        """Follow the attributes of any object that a module holds, such as a cache of transformers."""
        value = step.value
        if isinstance(value, (torch.Tensor, torch.nn.Module, Variables)) or callable(value):
            return False
        if not isinstance(value, (list, dict)):
            return not is_library(type(value))
        is_state = len(value) <= _LONGEST_OUTER and step.key not in _MODULE_FIELDS
        if is_state and any(isinstance(item, torch.Tensor) for _, item in _items(value)):
            self._remember(value, step.prefix, None)
        return is_state

    def _places(self) -> list[Place]:
        return [
            Place(f"{holder.prefix}{key}", holder.role, holder.container, key, item)
            for holder in self._holders.values()
            for key, item in _items(holder.container)
        ]

    def tensor_places(self) -> list[Place]:
        return [place for place in self._places() if isinstance(place.original, torch.Tensor)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that the places hold now, under each of their names."""
        found = {place.name: place.original for place in self.tensor_places()}
        for name in [name for name, tensor in found.items() if is_wrapper(tensor)]:
            found |= {f"{name}.{key}": part for key, part in parts_of(found.pop(name)).items()}
        return found


def _items(container: Any) -> list[tuple[Any, Any]]:
    if has_script_attributes(container):
        return container.items()
    items = container.copy().items() if isinstance(container, (dict, Variables)) else enumerate(container)
    return [(key, item) for key, item in items if key not in _MODULE_FIELDS]
