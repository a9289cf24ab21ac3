"""Flattens a model's nested arguments and results to named torch tensors and a `Tree`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.artifact.constants import encode, is_constant, qualified_name
from exporter.artifact.containers import open_container
from exporter.artifact.trees import Leaf, Tree, child_path, leaves, unflatten
from exporter.errors import UsageError

from .methods import module_of
from .tensors import SYMBOLIC

Tensors = dict[str, torch.Tensor]

_DEEPEST = 64


def unique_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _flatten(value: object, path: str, tensors: Tensors, rename: Callable[[str], str], depth: int) -> Tree:
    if isinstance(value, (torch.Tensor, *SYMBOLIC)):
        name = unique_name(rename(path), tensors)
        tensors[name] = value
        return {"tensor": name} if isinstance(value, torch.Tensor) else {"tensor": name, "number": True}
    if (constant := encode(value)) is not NotImplemented:
        return {"value": constant}
    if depth > _DEEPEST:
        raise UsageError(f"{path[:80]}... is nested more than {_DEEPEST} deep, or contains itself")
    kind, items = open_container(value, path)
    if any(not is_constant(key) for key, _ in items):
        raise UsageError(f"{path} has a key that is neither a string nor a number")
    children = [
        (encode(key), _flatten(item, child_path(path, key), tensors, rename, depth + 1))
        for key, item in items
    ]
    if type(value) in (tuple, list, dict):
        return {"kind": kind, "items": children}
    return {"kind": kind, "class": qualified_name(type(value)), "items": children}


def flatten(value: object, prefix: str, rename: Callable[[str], str] = str) -> tuple[Tensors, Tree]:
    tensors: Tensors = {}
    return tensors, _flatten(value, prefix, tensors, rename, 0)


def match(tree: Tree, value: object, path: str) -> Iterator[Leaf]:
    """The torch tensors in a value. Raises UsageError unless the value has the tree's form."""
    return leaves(tree, value, path, (torch.Tensor,))


def _signature(model: Callable[..., object]) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):
        return None


def _positional_names(model: Callable[..., object], count: int) -> list[str]:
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
    model: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    labels: tuple[object, ...] = (),
    reserved: Iterable[str] = (),
) -> tuple[Tensors, Tree]:
    """The call's tensors by manifest name, and the tree of its arguments by their names in `forward`."""
    taken = set(reserved)
    if (module := module_of(model)) is not None:
        taken.update(name for name, _ in module.named_parameters(remove_duplicate=False))
        taken.update(name for name, _ in module.named_buffers(remove_duplicate=False))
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


def unflatten_arguments(tree: Tree, tensors: Mapping[str, object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call as it was made at export."""
    arguments = unflatten(tree, tensors)
    return tuple(arguments.pop(name) for name in tree["positional"][: tree["by_position"]]), arguments


def split_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs in any form that a model file may give them, as arguments and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)), {}
