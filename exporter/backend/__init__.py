"""The `torch.compile` backend named "export_mlir"."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from exporter.frontend import torch_private

from .options import Options
from .partitioned import PartitionedGraph
from .placements import compile_report

__all__ = ["compile_graph", "compile_report"]


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[object], *, options: Mapping[str, object] | None = None
) -> Callable[..., Any]:
    """Sends one of dynamo's graphs, and its backward graph, through the exporter."""
    settings = Options.parse(options or {})
    forward, backward = (
        functools.partial(PartitionedGraph, settings, direction) for direction in ("forward", "backward")
    )
    return torch_private.through_autograd(forward, backward)(module, example_inputs)
