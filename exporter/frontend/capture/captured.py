"""The result of capture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from exporter.artifact.manifest import Role
from exporter.frontend.structure import Tree

from .call_log import CallLog
from .dynamic_sizes import DynamicSizes, Sizes
from .own_float64 import OwnFloat64


@dataclass
class Slot:
    """An argument or a result of the graph, with its role in the manifest."""

    name: str
    role: Role
    node: fx.Node
    # The real tensor behind an argument. A cotangent has none.
    value: torch.Tensor | None = None
    of: str | None = None
    rebinds: bool = False
    aliases: tuple[str, ...] = ()
    parallel_style: str = ""  # From the model's own plan for tensor parallelism.

    @property
    def identity(self) -> object:
        """The same in each trace of a model. A constant's name may depend on the order of use."""
        return id(self.value) if self.role is Role.CONSTANT else self.name

    @property
    def fake(self) -> torch.Tensor:
        return self.node.meta["val"]


@dataclass(eq=False)
class Captured:
    """A functional aten graph from flat tensors to flat tensors, and what those tensors are."""

    kind: str
    graph: fx.Graph
    inputs: list[Slot]
    outputs: list[Slot]
    arguments: Tree
    results: Tree
    sizes: DynamicSizes
    fake_mode: Any
    # The model's calls into torch, in order. Kept only when there are dynamic sizes.
    calls: CallLog
    # Captures the same model again, at other sizes.
    at_sizes: Callable[[Sizes], Captured] = field(init=False)
    notices: list[str] = field(default_factory=list)
    own_float64: OwnFloat64 = field(default_factory=OwnFloat64)
    # The files and lines at which the model itself addresses a tensor's storage, with `as_strided`.
    storage_lines: set[tuple[str, int]] = field(default_factory=set)
    # The lines whose conditions on data have become branches or loops.
    branches: list[str] = field(default_factory=list)
    # If the model branches on its sizes, a trace for each path, this one included. A call takes the first
    # whose conditions hold.
    paths: list[Captured] = field(default_factory=list)
    training: dict[str, Any] | None = None
    # The weights whose values Python has got.
    read_weights: set[str] = field(default_factory=set)
    # Whether a call leaves other Python state than it found.
    changes_python: bool = False

    @property
    def updated(self) -> set[str]:
        """The names of the arguments that a call updates."""
        return {slot.of or "" for slot in self.outputs if slot.role is Role.UPDATE}
