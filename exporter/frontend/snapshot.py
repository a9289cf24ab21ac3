"""Records all the Python state that a model's code can reach, so that it can be compared and put back."""

from __future__ import annotations

import argparse
import collections
import dis
import enum
import functools
import gc
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from . import stores
from .reach import is_library, is_project_class, names_used
from .source_files import is_model_code, is_project_code
from .stores import WHOLE, Items, Kind
from .torch_private import has_script_attributes, script_submodules
from .wrappers import is_wrapper

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
# The generators behind `random.random()` and `np.random.rand()`, each with the module that draws from it.
SHARED_GENERATORS: dict[Any, Any] = {module: module.random.__self__ for module in (random, np.random)}
# The classes of Python and PyTorch whose attributes hold the user's data.
_OPEN_CLASSES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
    torch.distributions.Transform,
    types.SimpleNamespace,
    argparse.Namespace,
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
    functools.partialmethod,
    functools.cached_property,
    threading.local,
)
CACHED_FUNCTION = type(functools.cache(id))
_ENTRY_METHODS = ("forward", "__call__", "step", "backward")
_UNNAMED_KEYS = (WHOLE, "_modules", "_parameters", "_buffers", "__defaults__", "__kwdefaults__")
_PLAIN_DATA = (*ATOMS, list, dict, set, collections.deque)


class Spot(NamedTuple):
    """How the walk came to an object."""

    path: Hashable  # Equal for the objects that have the same role in two snapshots.
    name: str
    in_package: bool = False  # Behind an object of an installed package, which may have threads of its own.

    def at(self, key: object) -> Spot:
        is_plain = type(key) in ATOMS
        label = key if is_plain else id(key)
        if key is WHOLE or not is_plain or key in _UNNAMED_KEYS:
            return Spot((self.path, label), self.name, self.in_package)
        return Spot((self.path, label), f"{self.name}.{key}" if self.name else str(key), self.in_package)


@dataclass
class Store:
    """A mutable object, and what it held when the snapshot was taken."""

    holder: Any
    kind: Kind
    spot: Spot
    items: Items

    @property
    def is_hook_table(self) -> bool:
        return type(self.holder) is collections.OrderedDict and self.spot.name.endswith("_hooks")

    def is_changed(self) -> bool:
        return not stores.is_unchanged(self.items, self.kind.read(self.holder))


class Proxy:
    """Stands in for a value. A snapshot looks through the proxy."""

    __slots__ = ("_value",)
    _value: Any


class Snapshot:
    """Walks containers, attributes, slots, classes, closures, defaults and globals, breadth first.

    An object that `earlier` has seen keeps its path and its name. A new one goes by the way to it.
    """

    def __init__(self, roots: Iterable[tuple[str, object]], earlier: Snapshot | None = None) -> None:
        self.stores: list[Store] = []
        self.spots: dict[int, Spot] = {}
        self.objects: list[Any] = []  # Holding the objects also keeps their ids unique.
        self._earlier = earlier
        self._pending: collections.deque[tuple[Any, Spot]] = collections.deque()
        self._scopes: dict[int, Store] = {}
        self._modules: list[types.ModuleType] = []
        self._names: dict[str, None] = {}  # Those that the user's own code uses.
        shared = [(module.__name__, generator) for module, generator in SHARED_GENERATORS.items()]
        for name, root in (*roots, *shared):
            self._offer(root, Spot(name, name))
        while self._pending:
            while self._pending:
                self._enter(*self._pending.popleft())
            for module in self._modules:
                self._use_globals(vars(module), self._names, module.__name__)

    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.objects if issubclass(type(value), torch.Tensor)]

    def is_changed(self) -> bool:
        return any(store.is_changed() for store in self.stores)

    def restore(self, replace: Callable[[Any, Spot], Any] | None = None) -> None:
        """Put every item back, or what `replace` makes of it."""
        for store in self.stores:
            items = store.items
            if replace:
                items = {key: replace(value, store.spot.at(key)) for key, value in items.items()}
            if not stores.is_unchanged(items, store.kind.read(store.holder)):
                store.kind.write(store.holder, items)

    def _offer(self, value: Any, spot: Spot) -> None:
        if issubclass(type(value), Proxy):
            value = value._value
        if type(value) in ATOMS or id(value) in self.spots:
            return
        if self._earlier and id(value) in self._earlier.spots:
            spot = self._earlier.spots[id(value)]
        elif not self._earlier or isinstance(value, (type, types.ModuleType)):
            spot = Spot(id(value), spot.name, spot.in_package)
        self.spots[id(value)] = spot
        self.objects.append(value)
        self._pending.append((value, spot))

    def _keep(self, holder: Any, kind: Kind, spot: Spot, enters: Callable[[Any], bool] | None = None) -> None:
        store = Store(holder, kind, spot, kind.read(holder))
        self.stores.append(store)
        for key, value in store.items.items():
            if type(value) not in ATOMS and (enters is None or enters(value)):
                is_hook = store.is_hook_table and isinstance(value, types.FunctionType)
                self._offer(value, spot.at(value.__code__ if is_hook else key))

    def _keep_attributes(self, holder: Any, spot: Spot) -> None:
        attributes = getattr(holder, "__dict__", None)
        if type(attributes) is dict and id(attributes) not in self.spots:
            self.spots[id(attributes)] = own = spot._replace(path=(spot.path, "__dict__"))
            self.objects.append(attributes)
            self._keep(attributes, stores.ATTRIBUTES, own)

    def _enter(self, value: Any, spot: Spot) -> None:
        kind: Any = type(value)
        if (items := stores.kind_of(kind)) is not None:
            self._keep(value, items, spot)
        if kind in (dict, list, set, collections.OrderedDict):
            return
        if kind is torch.Tensor or kind is torch.nn.Parameter or is_wrapper(value):
            self._keep_attributes(value, spot)
        elif issubclass(kind, tuple):
            for index, part in enumerate(value):
                self._offer(part, spot.at(index))
        elif kind is types.FunctionType:
            self._enter_function(value, spot)
        elif kind is types.CellType:
            self._keep(value, stores.CELL, spot)
        elif issubclass(kind, type):
            self._enter_class(value, spot)
        elif kind is types.ModuleType:
            if is_project_code(getattr(value, "__file__", None) or torch.__file__):
                self._modules.append(value)
        elif parts := _parts_of_wrapper(value):
            for index, part in enumerate(parts):
                self._offer(part, spot._replace(path=(spot.path, index)))
        elif not issubclass(kind, (torch.Tensor, enum.Enum)):
            self._enter_instance(value, spot)

    def _enter_instance(self, value: Any, spot: Spot) -> None:
        kind: Any = type(value)
        if has_script_attributes(value):
            return self._keep(value, stores.SCRIPT_ATTRIBUTES, spot)
        if submodules := script_submodules(value):
            return self._offer(submodules, spot)
        if not is_library(kind):
            self._offer(kind, Spot(None, ""))
            if not (issubclass(kind, _OPEN_CLASSES) or is_project_class(kind)):
                spot = spot._replace(in_package=True)
            if stores.slots_of(kind):
                self._keep(value, stores.SLOTS, spot._replace(path=(spot.path, "__slots__")))
        elif not (issubclass(kind, _OPEN_CLASSES) or (issubclass(kind, queue.Queue) and not spot.in_package)):
            return
        self._keep_attributes(value, spot)

    def _enter_class(self, kind: type, spot: Spot) -> None:
        if is_library(kind) or issubclass(kind, enum.Enum):
            return
        spot = Spot(spot.path, kind.__name__)
        if is_project_class(kind):
            self._keep(kind, stores.CLASS, spot)
        else:
            self._keep(kind, stores.CLASS, spot, lambda value: isinstance(value, _PLAIN_DATA))
        for part in (*kind.__bases__, *_methods_run(kind)):
            self._offer(part, spot.at(part))

    def _enter_function(self, function: types.FunctionType, spot: Spot) -> None:
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_model_code(code.co_filename) or not function.__dict__:
                self._offer(cell, Spot((spot.path, name), name, spot.in_package))
        self._keep_attributes(function, spot)
        if not is_model_code(code.co_filename):
            return
        if function.__defaults__ or function.__kwdefaults__:
            self._keep(function, stores.DEFAULTS, spot._replace(name=f"a default of {function.__name__}"))
        names = dict.fromkeys(names_used(code))
        if is_project_code(code.co_filename):
            self._names |= names
            for name in names:  # The function may import a module itself.
                for module in (name, f"{scope.get('__package__')}.{name}"):
                    if type(sys.modules.get(module)) is types.ModuleType:
                        self._offer(sys.modules[module], spot)
            self._use_globals(scope, names, "globals")
        elif not is_library(function):
            # An installed package is followed only within each module, or the walk would cover all of it.
            own = [name for name in names if _is_own_data(scope.get(name, scope), scope)]
            self._use_globals(scope, [*own, *_globals_assigned(code)], "globals")

    def _use_globals(self, scope: dict[str, Any], names: Iterable[str], prefix: str) -> None:
        if id(scope) not in self._scopes:
            store = Store(stores.Globals(scope, {}), stores.GLOBALS, Spot((id(scope), "globals"), prefix), {})
            self._scopes[id(scope)] = store
            self.stores.append(store)
        store = self._scopes[id(scope)]
        for name in names:
            if name not in store.holder.names and not name.startswith("__"):
                store.holder.names[name] = None
                if name in scope:
                    store.items[name] = scope[name]
                    self._offer(scope[name], store.spot.at(name))


def _parts_of_wrapper(value: Any) -> tuple[object, ...]:
    kind: Any = type(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in BOUND_BUILTINS:
        return (value.__self__,)
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    if kind is weakref.ref:
        return (value(),)
    if kind is not CACHED_FUNCTION:
        return ()
    if not is_project_cache(value):
        return (value.__wrapped__,)
    # Only the garbage collector shows the results. A cache of limited size must not be written to.
    is_limited = value.cache_info().maxsize is not None
    return tuple(part for part in gc.get_referents(value) if not (is_limited and type(part) is dict))


def is_project_cache(value: Any) -> bool:
    """Whether the value is one of the user's own functions under `functools.lru_cache`."""
    code = getattr(value.__wrapped__, "__code__", None) if type(value) is CACHED_FUNCTION else None
    return code is not None and is_project_code(code.co_filename)


def _is_own_data(value: object, scope: dict[str, Any]) -> bool:
    if isinstance(value, types.FunctionType):
        return value.__globals__ is scope
    kind: Any = value if isinstance(value, type) else type(value)
    is_data = kind is not value and (kind in ATOMS or stores.kind_of(kind) or hasattr(kind, "__next__"))
    return value is not scope and bool(is_data or kind.__module__ == scope.get("__name__"))


@functools.lru_cache(maxsize=4096)
def _globals_assigned(code: types.CodeType) -> list[str]:
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2]:
        return []
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"]


def _methods_run(kind: type) -> list[types.FunctionType]:
    """The methods of an installed class that a call can lead to, going by the names in their code."""
    bases = [vars(base) for base in kind.__mro__ if not is_library(base)]
    names, methods = dict.fromkeys(_ENTRY_METHODS), []
    pending = list(names)
    while pending:
        name = pending.pop()
        for members in bases:
            method: Any = members.get(name)
            while isinstance(method, (types.FunctionType, staticmethod, classmethod)):
                if isinstance(method, types.FunctionType):
                    methods.append(method)
                    fresh = dict.fromkeys(used for used in names_used(method.__code__) if used not in names)
                    names |= fresh
                    pending += fresh
                method = getattr(method, "__wrapped__", None)
    return methods


def rebuilt(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A tuple or a bound built-in method with its parts replaced. Neither can be changed in place."""
    kind: Any = type(value)
    if kind in BOUND_BUILTINS:
        owner = replace(value.__self__)
        return value if owner is value.__self__ else getattr(owner, value.__name__)
    if not issubclass(kind, tuple):
        return value
    parts = [replace(part) for part in value]
    if all(new is old for new, old in zip(parts, value, strict=True)):
        return value
    return getattr(kind, "_make", kind)(parts)
