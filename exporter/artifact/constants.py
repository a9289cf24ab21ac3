"""The constants among a model's arguments and results, as JSON.

A manifest is data, so nothing here imports a module that a manifest names. That includes torch.
"""

from __future__ import annotations

import enum
import math
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

# A constant that JSON lacks is a tagged object, such as {"float": "inf"}.
Constant: TypeAlias = bool | int | float | str | dict[str, Any] | None

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
# Classes and functions seen in this process, so that a result can be rebuilt as its own class.
_SEEN: dict[str, object] = {}


def qualified_name(definition: Callable[..., object]) -> str:
    """A class or a function as "module:name"."""
    name = f"{definition.__module__}:{definition.__qualname__}"
    if isinstance(definition, type) and definition.__module__ == "torch.return_types":
        name = f"torch.return_types:{definition.__name__}"
    _SEEN[name] = definition
    return name


def find_definition(name: str) -> object:
    """The class or function with this qualified name, or None if its module is not imported."""
    if name in _SEEN:
        return _SEEN[name]
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, (types.ModuleType, type)) else None
    return found


def encode(value: object) -> Constant:
    """The value as JSON, or NotImplemented if it is not a constant."""
    if isinstance(value, enum.Enum):
        return {"enum": qualified_name(type(value)), "member": value.name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if torch := sys.modules.get("torch"):
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
    if isinstance(value, (slice, range)):
        return {type(value).__name__: [encode(part) for part in (value.start, value.stop, value.step)]}
    if value is Ellipsis:
        return {"ellipsis": True}
    return {"named": qualified_name(value)} if isinstance(value, _NAMED) else NotImplemented


def is_constant(value: object) -> bool:
    return encode(value) is not NotImplemented


_DECODERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "complex": complex,
    "torch": lambda name: vars(torch).get(name) if (torch := sys.modules.get("torch")) else name,
    "device": lambda name: torch.device(name) if (torch := sys.modules.get("torch")) else name,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "named": find_definition,
}


def decode(data: Constant) -> object:
    """A dtype, a device or an enum's member comes as its name if its module is not imported."""
    if not isinstance(data, dict):
        return data
    if "enum" in data:
        members = find_definition(data["enum"])
        return members[data["member"]] if isinstance(members, enum.EnumMeta) else data["member"]
    ((tag, content),) = data.items()
    return _DECODERS[tag](content)


def is_same(data: Constant, value: object) -> bool:
    """Whether the value is the stored constant, in type too: 2 is not 2.0."""
    return repr(encode(value)) == repr(data) or (isinstance(value, str) and value == stand_in(data))


def stand_in(data: Constant) -> str | None:
    """The string that a caller may give for a constant whose module the caller need not import."""
    match data:
        case {"torch": str(name)} | {"device": str(name)}:
            return name
        case {"enum": str(home), "member": str(member)} if find_definition(home) is None:
            return member
        case {"named": str(name)} if find_definition(name) is None:
            return name
    return None
