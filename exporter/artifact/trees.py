"""The nested arguments and results of a model, as a JSON tree whose tensors are names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

import numpy as np
from msgspec import Meta

from exporter._support.nesting import is_too_deep
from exporter.errors import UsageError

from .constants import Constant, decode, find_definition, is_constant, is_same, stand_in
from .containers import open_container, rebuild_container

# The functional form, because "class" is a keyword.
Tree = TypedDict(
    "Tree",
    {
        "tensor": Annotated[str, Meta(description="A tensor: the name of an input or an output.")],
        "number": Annotated[bool, Meta(description="Whether the model has the tensor as a Python number.")],
        "size": Annotated[
            bool,
            Meta(description="Whether the model takes an int n, and the tensor is empty, of shape [n, 0]."),
        ],
        "value": Annotated[
            Constant, Meta(description="A constant. An object stands for one that JSON lacks.")
        ],
        "kind": Annotated[str, Meta(description="A container: tuple, list, dict, namedtuple or object.")],
        "class": Annotated[str, Meta(description="The container's class, as module:name, unless built in.")],
        "items": Annotated[
            list[tuple[Any, "Tree"]], Meta(description="Each key, as a constant, with its tree.")
        ],
        "positional": Annotated[
            list[str], Meta(description="At the root of the arguments: their names, by position.")
        ],
        "by_position": Annotated[
            int, Meta(description="At the root of the arguments: how many the example gave by position.")
        ],
        "labels": Annotated[
            str, Meta(description="At the root of a training step's arguments: the name of the labels.")
        ],
    },
    total=False,
)


class Leaf(NamedTuple):
    """A tensor among the arguments of a call."""

    name: str
    tensor: Any
    # Puts another tensor in its place in its container. None for a tensor that is an argument by itself.
    replace: Callable[[object], None] | None


def child_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def unflatten(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    """The Python value that the tree describes, with these tensors in it."""
    if tree.get("size"):
        return tensors[tree["tensor"]].shape[0]
    if "tensor" in tree:
        return tensors[tree["tensor"]].item() if tree.get("number") else tensors[tree["tensor"]]
    if "value" in tree:
        return decode(tree["value"])
    items = [(decode(key), unflatten(child, tensors)) for key, child in tree["items"]]
    if tree["kind"] == "dict" and "class" not in tree:
        return dict(items)
    return rebuild_container(tree["kind"], find_definition(tree["class"]) if "class" in tree else None, items)


def leaves(tree: Tree, value: object, path: str, tensor_types: tuple[type, ...]) -> Iterator[Leaf]:
    """The tensors in a value. Raises UsageError unless the value has the tree's containers and constants."""
    is_tensor = isinstance(value, tensor_types)
    if tree.get("size"):
        if type(value) is not int or value < 0:
            raise UsageError(f"{path} must be an int of 0 or more, not {_shown(value)}")
        is_numpy = np.ndarray in tensor_types
        yield Leaf(
            tree["tensor"],
            np.empty((value, 0), np.float32) if is_numpy else tensor_types[0](value, 0).float(),
            None,
        )
    elif "tensor" in tree:
        if not is_tensor:
            raise UsageError(f"{path} must be a tensor, not {type(value).__name__}")
        yield Leaf(tree["tensor"], value, None)
    elif "value" in tree:
        if not is_same(tree["value"], value):
            fixed = decode(tree["value"])
            fixed = stand_in(tree["value"]) if fixed is None else fixed
            given = "a tensor" if is_tensor and not is_constant(value) else _shown(value)
            raise UsageError(f"{path} was fixed to {fixed!r} at export, but is {given}")
    else:
        is_leaf = is_tensor or is_constant(value)
        kind, items = ("", []) if is_leaf else open_container(value, path)
        expected = {decode(key): child for key, child in tree["items"]}
        if is_leaf or expected.keys() != dict(items).keys():
            found = type(value).__name__ if is_leaf else [key for key, _ in items]
            raise UsageError(f"{path} must be a {tree['kind']} with the items {list(expected)}, not {found}")
        for key, item in items:
            for name, tensor, replace in leaves(expected[key], item, child_path(path, key), tensor_types):
                yield Leaf(name, tensor, replace or _setter(value, kind, key))


def _shown(value: object) -> str:
    return f"a deeply nested {type(value).__name__}" if is_too_deep(value) else repr(value)


def _setter(container: Any, kind: str, key: Any) -> Callable[[object], None]:
    return lambda new: setattr(container, key, new) if kind == "object" else container.__setitem__(key, new)


def name_arguments(tree: Tree, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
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
