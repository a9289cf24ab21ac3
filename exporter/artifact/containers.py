"""Takes apart, and puts together again, the containers among a model's arguments and results."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from exporter.errors import UsageError

Items: TypeAlias = list[tuple[Any, object]]


class Record(dict[str, object]):
    """Stands in for a class that this process has not imported. Its items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def open_container(value: object, path: str) -> tuple[str, Items]:
    """The container's kind, and its keys with their values. `path` names the container in an error."""
    if isinstance(value, tuple):
        if names := getattr(value, "_fields", None) or getattr(value, "__match_args__", None):
            return "namedtuple", list(zip(names, value, strict=True))
        return "tuple", list(enumerate(value))
    if isinstance(value, list):
        return "list", list(enumerate(value))
    if isinstance(value, Mapping):
        return "dict", list(value.items())
    torch = sys.modules.get("torch")
    if not isinstance(value, (types.ModuleType, np.ndarray, torch.nn.Module if torch else ())):
        slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
        if slots or hasattr(value, "__dict__"):
            fields = {
                name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
            }
            return "object", list({**fields, **getattr(value, "__dict__", {})}.items())
    raise UsageError(
        f"{path} is a {type(value).__name__}; use tensors, numbers, strings and containers of them"
    )


def rebuild_container(kind: str, cls: Any, items: Items) -> object:
    """`cls` is the container's class, or None if that is built in or not imported."""
    values: list[Any] = [value for _, value in items]
    if kind == "list":
        return values
    if kind == "tuple":
        torch = sys.modules.get("torch")
        return cls(values) if torch and cls is torch.Size else tuple(values)
    if kind == "namedtuple":
        if not (isinstance(cls, type) and issubclass(cls, tuple)):
            return collections.namedtuple("Record", [key for key, _ in items], rename=True)(*values)
        return cls._make(values) if hasattr(cls, "_make") else cls(values)
    if not isinstance(cls, type):
        return Record(items)
    if kind == "dict":
        if not issubclass(cls, (dict, collections.UserDict)) or cls is collections.defaultdict:
            return dict(items)
        return cls(**dict(items)) if hasattr(cls, "__dataclass_fields__") else cls(dict(items))
    instance = object.__new__(cls) if cls is not types.SimpleNamespace else cls()
    for key, value in items:
        object.__setattr__(instance, key, value)
    return instance
