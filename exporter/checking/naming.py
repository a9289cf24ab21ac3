"""Pairs eager's tensors with the program's, whose names gain underscores where two would be the same."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from exporter.artifact import trees
from exporter.artifact.manifest import Manifest, Role
from exporter.frontend.structure import Tensors, Tree, flatten, unique_name


def state_names(manifest: Manifest, own_names: Iterable[str]) -> dict[str, str]:
    """The manifest name of each of the model's tensors. An input keeps its name, and a weight gives way."""
    taken = {spec.name for spec in manifest.inputs if spec.role is Role.INPUT}
    names = {}
    for own in own_names:
        names[own] = unique_name(own, taken)
        taken.add(names[own])
    return names


def name_results(exported: Tree, result: object) -> tuple[Tensors, str]:
    """Eager's results by the names at the same places of the program's tree, and where the trees differ."""
    tensors, eager = flatten(result, "output")
    named: Tensors = {}

    def pair(exported: Tree, eager: Tree, path: str) -> str:
        if exported.get("number") and isinstance(number := eager.get("value"), (bool, int, float, dict)):
            named[exported["tensor"]] = torch.from_numpy(np.array(trees.unflatten(eager, {}) or number))
            return ""
        forms = [_describe(tree) for tree in (exported, eager)]
        if forms[0] != forms[1]:
            return f"{path} is {forms[0]}, but should be {forms[1]}"
        if "tensor" in exported:
            named[exported["tensor"]] = tensors[eager["tensor"]]
        children = zip(exported.get("items", ()), eager.get("items", ()), strict=True)
        found = [pair(one, other, f"{path}.{key}") for (key, one), (_, other) in children]
        return next(filter(None, found), "")

    return named, pair(exported, eager, "output")


def _describe(tree: Tree) -> str:
    if "items" in tree:
        # A model file is a module of another name each time that it is loaded.
        kind = tree.get("class", tree["kind"]).rpartition(":")[2]
        return f"a {kind} with the items {[key for key, _ in tree['items']]}"
    return "a tensor" if "tensor" in tree else repr(tree["value"])
