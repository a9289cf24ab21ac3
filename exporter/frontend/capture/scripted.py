"""Runs the methods of scripted modules in TorchScript's interpreter, whose operators a trace then records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from exporter._support.attributes import replaced
from exporter.frontend import torch_private
from exporter.ir import Inexpressible

_CALL = torch.ScriptMethod.__call__


def _refuse_own_state(graph: Any) -> None:
    """TorchScript keeps attributes other than parameters and buffers where no snapshot sees them."""
    changed = [node.s("name") for node in graph.findAllNodes("prim::SetAttr")]
    for kind in ("aten::append", "aten::_set_item", "aten::pop", "aten::extend", "aten::clear"):
        holders = (node.inputsAt(0).node() for node in graph.findAllNodes(kind))
        changed += [holder.s("name") for holder in holders if holder.kind() == "prim::GetAttr"]
    if changed:
        raise Inexpressible(f"a scripted module changes its attribute {changed[0]}; update a buffer in place")


def call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_own_state(method.inlined_graph)
    with torch_private.running_a_script():
        return _CALL(method, *args, **kwargs)


@contextlib.contextmanager
def tracing_scripts() -> Iterator[None]:
    """The optimising executor would fuse operators, by what it has seen of real tensors."""
    with torch.jit.optimized_execution(False), replaced(torch.ScriptMethod, "__call__", call_method):
        yield
