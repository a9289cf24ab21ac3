"""Runs a captured graph on real tensors."""

from __future__ import annotations

import collections
import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from exporter.artifact.manifest import Role
from exporter.frontend.tensors import SYMBOLIC

from .captured import Captured
from .regions import Control, Region


class Replay:
    """Iterating runs the nodes, and gives each while it and its operands are in `values`."""

    def __init__(self, captured: Captured, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
        self._captured = captured
        names = captured.sizes.names.items()
        self._known = {symbol: sympy.Integer(sizes[name]) for symbol, name in names if name in sizes}
        pairs = zip(captured.inputs, tensors, strict=True)
        self.values: dict[fx.Node, Any] = {slot.node: laid_out(tensor, slot.fake) for slot, tensor in pairs}

    def __iter__(self) -> Iterator[fx.Node]:
        *nodes, output = (node for node in self._captured.graph.nodes if node.op != "placeholder")
        last_use = {used: node for node in (*nodes, output) for used in (node, *node.all_input_nodes)}
        unfitted = {slot.node for slot in self._captured.inputs if slot.role is Role.COTANGENT}
        values = self.values
        for node in nodes:
            for used in unfitted.intersection(node.all_input_nodes):
                values[used] = _fitted(values[used], [self.number(size) for size in used.meta["val"].shape])
            values[node] = self.compute(node, values)
            yield node
            for used in (node, *node.all_input_nodes):
                if last_use[used] is node:
                    del values[used]

    def compute(self, node: fx.Node, operands: Mapping[fx.Node, Any]) -> Any:
        """The node's result on these operands."""
        values: ChainMap[fx.Node, Any] = ChainMap({}, operands)  # type: ignore[arg-type]
        with torch.no_grad():
            run_node(node, values, self._known)
        return values[node]

    def number(self, item: Any) -> Any:
        """The value of a symbolic number. Anything else stays as it is."""
        return _number(item, self._known)


def replay(
    captured: Captured, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """The graph's results, for one tensor for each of its inputs."""
    run = Replay(captured, tensors, sizes)
    collections.deque(run, maxlen=0)
    return [run.values[slot.node] for slot in captured.outputs]


def _number(item: Any, known: Mapping[Any, Any]) -> Any:
    return item.node.pytype(item.node.expr.xreplace(known)) if isinstance(item, SYMBOLIC) else item


def run_node(node: fx.Node, values: MutableMapping[fx.Node, Any], known: dict[Any, Any]) -> None:
    def resolve(item: Any) -> Any:
        if isinstance(item, Region):
            return functools.partial(_run_region, item, values, known)
        return values[item] if isinstance(item, fx.Node) else _number(item, known)

    if node.op == "get_attr":
        values[node] = node.meta["constant"]
    else:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)
        values[node] = node.target(*args, **kwargs)
    if isinstance(node.target, Control):  # Contiguous, as they were traced.
        values[node] = [result.contiguous() for result in values[node]]
    _bind(node.meta["val"], values[node], known)


def _run_region(region: Region, outer: Any, known: dict[Any, Any], *tensors: torch.Tensor) -> list[Any]:
    values = ChainMap(
        {node: tensor.contiguous() for node, tensor in zip(region.inputs, tensors, strict=True)}, outer
    )
    known = dict(known)
    for node in region.nodes:
        run_node(node, values, known)
    return [values[node] for node in region.outputs]


def _fitted(cotangent: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Where its output's size depends on data, a cotangent is cut to that size, or filled up with ones."""
    gaps = [gap for size, have in zip(shape, cotangent.shape, strict=True) for gap in (size - have, 0)]
    return torch.nn.functional.pad(cotangent, gaps[::-1], value=1) if any(gaps) else cotangent


def laid_out(tensor: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    """The graph's views assume the strides that were traced."""
    strides = fake.stride()
    if not all(isinstance(number, int) for number in (*fake.shape, *strides)) or 0 in strides:
        return tensor.contiguous()
    if tensor.stride() == strides and not tensor.storage_offset():
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def _bind(fake: Any, real: Any, known: dict[Any, Any]) -> None:
    """Learn the symbols that depend on data."""
    if isinstance(fake, torch.Tensor) and isinstance(real, torch.Tensor):
        fake, real = fake.shape, real.shape
    if isinstance(fake, (list, tuple)):
        for pair in zip(fake, real, strict=False):
            _bind(*pair, known)
    elif isinstance(fake, SYMBOLIC) and len(unknown := fake.node.expr.free_symbols - known.keys()) == 1:
        known[unknown.pop()] = sympy.Float(real, 17) if isinstance(real, float) else sympy.Integer(int(real))
