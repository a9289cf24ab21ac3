"""The `torch.compile` backend named "export_mlir"."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from exporter.frontend import torch_private
from exporter.frontend.capture.own_float64 import holds_float64

from .options import Options
from .partitioned import PartitionedGraph
from .placements import compile_report

__all__ = ["compile_graph", "compile_report"]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Sends one of dynamo's graphs, and its backward graph, through the exporter.

    Every `mode` gives the same program, since the modes choose among Inductor's kernels.
    """
    settings = dataclasses.replace(Options.parse(options or {}), has_own_float64=_has_own_float64(module))
    forward, backward = (
        functools.partial(PartitionedGraph, settings, direction) for direction in ("forward", "backward")
    )
    return torch_private.through_autograd(forward, backward)(module, example_inputs)


def _has_own_float64(module: fx.GraphModule) -> bool:
    """Dynamo passes a Python float that varies as a float64 tensor, which is not the model's own."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(
        holds_float64(node.meta.get("example_value", node.meta.get("val")))
        and not getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        for graph in graphs
        for node in graph.nodes
    )
