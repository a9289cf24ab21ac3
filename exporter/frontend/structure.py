"""Nested arguments and results, as named tensors and a JSON tree.

A tree is `{"tensor": name}`, `{"value": constant}`, or `{"kind": ..., "items": [[key, tree], ...]}`. A
container that is not a plain tuple, list or dict also names its `class`.
"""

from __future__ import annotations

import collections
import enum
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from exporter.artifact.trees import Tree
from exporter.errors import UsageError

from .tensors import SYMBOLIC

Tensors = dict[str, torch.Tensor]

_DEEPEST = 64
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
# Classes and functions seen in this process, so that a result can be rebuilt as its own class.
_SEEN: dict[str, Any] = {}


class Record(dict[str, Any]):
    """Stands in for a class that this process has not imported. Its items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _name_of(thing: Any) -> str:
    name = f"{thing.__module__}:{thing.__qualname__}"
    if isinstance(thing, type) and thing.__module__ == "torch.return_types":
        name = f"torch.return_types:{thing.__name__}"
    _SEEN[name] = thing
    return name


def _find(name: str) -> Any:
    """A manifest is data, so this imports nothing."""
    if name in _SEEN:
        return _SEEN[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, (types.ModuleType, type)) else None
    return found


def _encode(value: Any) -> Any:
    """A constant as JSON, or NotImplemented for a container."""
    if isinstance(value, enum.Enum):
        return {"enum": _name_of(type(value)), "member": value.name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, (slice, range)):
        return {type(value).__name__: [_encode(it) for it in (value.start, value.stop, value.step)]}
    if value is Ellipsis:
        return {"ellipsis": True}
    return {"named": _name_of(value)} if isinstance(value, _NAMED) else NotImplemented


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "torch": lambda name: vars(torch).get(name),
    "device": torch.device,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "named": _find,
}


def _decode(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "enum" in data:
        kind = _find(data["enum"])
        return kind[data["member"]] if isinstance(kind, enum.EnumMeta) else data["member"]
    ((tag, content),) = data.items()
    return _DECODERS[tag](content)


def _open(value: Any, path: str) -> tuple[str, list[tuple[Any, Any]]]:
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return (
            ("namedtuple", list(zip(fields, value, strict=True)))
            if fields
            else ("tuple", list(enumerate(value)))
        )
    if isinstance(value, list):
        return "list", list(enumerate(value))
    if isinstance(value, Mapping):
        return "dict", list(value.items())
    if not isinstance(value, (torch.nn.Module, types.ModuleType, np.ndarray)):
        slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
        if slots or hasattr(value, "__dict__"):
            fields = {
                name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
            }
            return "object", list({**fields, **getattr(value, "__dict__", {})}.items())
    raise UsageError(
        f"{path} is a {type(value).__name__}; use tensors, numbers, strings and containers of them"
    )


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def unique_name(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _flatten(value: Any, path: str, tensors: Tensors, rename: Callable[[str], str], depth: int) -> Tree:
    if isinstance(value, (torch.Tensor, *SYMBOLIC)):
        name = unique_name(rename(path), tensors)
        tensors[name] = value
        return {"tensor": name} if isinstance(value, torch.Tensor) else {"tensor": name, "number": True}
    if (constant := _encode(value)) is not NotImplemented:
        return {"value": constant}
    if depth > _DEEPEST:
        raise UsageError(f"{path[:80]}... is nested more than {_DEEPEST} deep, or contains itself")
    kind, items = _open(value, path)
    if any(_encode(key) is NotImplemented for key, _ in items):
        raise UsageError(f"{path} has a key that is neither a string nor a number")
    children = [
        (_encode(key), _flatten(it, _join(path, key), tensors, rename, depth + 1)) for key, it in items
    ]
    if type(value) in (tuple, list, dict):
        return {"kind": kind, "items": children}
    return {"kind": kind, "class": _name_of(type(value)), "items": children}


def flatten(value: Any, prefix: str, rename: Callable[[str], str] = str) -> tuple[Tensors, Tree]:
    tensors: Tensors = {}
    return tensors, _flatten(value, prefix, tensors, rename, 0)


def _rebuild(kind: str, cls: Any, items: list[tuple[Any, Any]]) -> Any:
    values = [value for _, value in items]
    if kind == "list":
        return values
    if kind == "tuple":
        return torch.Size(values) if cls is torch.Size else tuple(values)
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


def unflatten(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    if "tensor" in tree:
        return tensors[tree["tensor"]].item() if tree.get("number") else tensors[tree["tensor"]]
    if "value" in tree:
        return _decode(tree["value"])
    items = [(_decode(key), unflatten(child, tensors)) for key, child in tree["items"]]
    if tree["kind"] == "dict" and "class" not in tree:
        return dict(items)
    return _rebuild(tree["kind"], _find(tree["class"]) if "class" in tree else None, items)


def match(
    tree: Tree, value: Any, path: str
) -> Iterator[tuple[str, torch.Tensor, Callable[[Any], None] | None]]:
    """Each tensor of a value that has the tree's form, with its name and a way to replace it."""
    if "tensor" in tree:
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"{path} must be a tensor, not {type(value).__name__}")
        yield tree["tensor"], value, None
    elif "value" in tree:
        if isinstance(value, torch.Tensor) or repr(_encode(value)) != repr(tree["value"]):
            given = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise UsageError(f"{path} was fixed to {_decode(tree['value'])!r} at export, but is {given}")
    else:
        is_leaf = isinstance(value, torch.Tensor) or _encode(value) is not NotImplemented
        kind, items = ("", []) if is_leaf else _open(value, path)
        expected = {_decode(key): child for key, child in tree["items"]}
        if is_leaf or expected.keys() != dict(items).keys():
            found = type(value).__name__ if is_leaf else [key for key, _ in items]
            raise UsageError(f"{path} must be a {tree['kind']} with the items {list(expected)}, not {found}")
        for key, item in items:
            for name, tensor, replace in match(expected[key], item, _join(path, key)):
                yield name, tensor, replace or _setter(value, kind, key)


def _setter(container: Any, kind: str, key: Any) -> Callable[[Any], None]:
    return lambda new: setattr(container, key, new) if kind == "object" else container.__setitem__(key, new)


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):
        return None


def _positional_names(model: Any, count: int) -> list[str]:
    names: list[str] = []
    rest = "args"
    signature = _signature(model)
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names + [f"{rest}.{index}" for index in range(count - len(names))]


def flatten_arguments(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None = None, labels: tuple[Any, ...] = ()
) -> tuple[Tensors, Tree]:
    """The call's tensors by manifest name, and the tree of its arguments by their names in `forward`."""
    taken: set[str] = set()
    if isinstance(model, torch.nn.Module):
        taken.update(name for name, _ in model.named_parameters(remove_duplicate=False))
        taken.update(name for name, _ in model.named_buffers(remove_duplicate=False))
    names = _positional_names(model, len(args))
    if labels:
        names = [*names[: len(args)], unique_name("labels", {*names[: len(args)], *(kwargs or {})})]
        args = (*args, *labels)
    arguments = dict(zip(names, args, strict=False))
    if twice := arguments.keys() & (kwargs or {}).keys():
        raise UsageError(f"the argument {min(twice)} is given both by position and by name")
    arguments.update(kwargs or {})
    tensors, tree = flatten(arguments, "", lambda name: f"input.{name}" if name in taken else name)
    tree |= {"positional": names, "by_position": len(args)}
    return tensors, tree | {"labels": names[-1]} if labels else tree


def unflatten_arguments(tree: Tree, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call as it was made at export."""
    arguments = unflatten(tree, tensors)
    return tuple(arguments.pop(name) for name in tree["positional"][: tree["by_position"]]), arguments


def name_arguments(tree: Tree, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. As in Python, each may come by position or by name."""
    expected = [key for key, _ in tree["items"]]
    named = dict(zip(tree["positional"], args, strict=False))
    if (
        len(named) < len(args)
        or named.keys() & kwargs.keys()
        or named.keys() | kwargs.keys() != set(expected)
    ):
        given = ", ".join([*named, *["..."] * (len(args) - len(named)), *kwargs])
        raise UsageError(f"the program takes the arguments ({', '.join(expected)}), but got ({given})")
    return {**named, **kwargs}
