"""Arguments that are Python ints and dynamic. Each becomes an empty tensor of that length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exporter.errors import UsageError
from exporter.frontend.structure import Tree, unique_name


def as_size(
    tree: Tree, spec: Any, path: str, tensors: dict[str, torch.Tensor]
) -> tuple[str, dict[int, Any]] | None:
    """Changes the tree of a constant that `dynamic_shapes` has a size for. Gives the new tensor's spec."""
    number = tree["value"]
    if (
        isinstance(spec, (Mapping, list, tuple))
        or spec == number
        or getattr(getattr(spec, "type", None), "name", "") == "STATIC"
    ):
        return None
    if type(number) is not int or number < 0:
        raise UsageError(f"{path} is {number!r}; only a tensor, or an int of 0 or more, can be dynamic")
    name = unique_name(path, tensors)
    tensors[name] = torch.empty(number, 0, dtype=torch.float32)
    del tree["value"]
    tree.update({"tensor": name, "size": True})
    return name, {0: spec}
