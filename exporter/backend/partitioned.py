"""Splits a graph between the runtime and eager PyTorch, where the options allow that."""

from __future__ import annotations

import itertools
import operator
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from exporter.errors import UnsupportedError
from exporter.runtimes import get_runtime
from exporter.targets import format_of

from . import placements
from .exported_graph import ExportedGraph, origin_of
from .options import Options

_NUMBERS = itertools.count()
_TIMED_RUNS = 5


def _operators(module: fx.GraphModule) -> list[fx.Node]:
    return [
        node
        for node in module.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]


def _fastest_seconds(run: Callable[..., Any], values: Sequence[Any]) -> float:
    seconds = []
    with torch.random.fork_rng(devices=[]):
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            run(*values)
            seconds.append(time.perf_counter() - start)
    return min(seconds)


class PartitionedGraph:
    """Places the graph at its first call, when there are real tensors to export with."""

    def __init__(self, options: Options, direction: str, module: fx.GraphModule, name: str = "") -> None:
        self._options, self._direction, self._module = options, direction, module
        self._name = name or f"{direction} graph {next(_NUMBERS)}"
        self._run: Callable[..., Any] | None = None
        # Nothing is written to, so a copy serves for a view where the strides are not those that were traced.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        module.recompile()

    def __call__(self, *values: Any) -> Any:
        if self._run is None:
            self._run = self._place(values)
        return self._run(*values)

    def _place(self, values: Sequence[Any]) -> Callable[..., Any]:
        exported = ExportedGraph(self._module, self._options, self._direction)
        try:
            exported.prepare(values)
        except UnsupportedError as error:
            if not self._options.fallback:
                hint = 'With the option "fallback", unsupported operators run in eager PyTorch.'
                raise UnsupportedError(f"{error}\n{hint}", error.refusals) from error
            return self._split(error)
        reason = ""
        if self._options.fallback == "measured":
            ours, eager = (_fastest_seconds(run, values) for run in (exported, self._module))
            reason = f"{ours * 1e3:.3g} ms exported, {eager * 1e3:.3g} ms in eager"
            if eager < ours:
                self._note(self._module, "eager", reason)
                return self._module
        self._note(
            self._module, get_runtime(self._options.runtime, format_of(self._options.target)).name, reason
        )
        return exported

    def _note(self, module: fx.GraphModule, place: str, reason: str) -> placements.Placement:
        operators = tuple(str(node.target) for node in _operators(module))
        placement = placements.Placement(self._name, operators, place, reason)
        placements.note(placement, None if self._options.dump is None else Path(self._options.dump))
        return placement

    def _refused(self, error: UnsupportedError) -> dict[fx.Node, str]:
        """The nodes that the error is about, with the reasons. All nodes, if the error names none."""
        nodes, refused = _operators(self._module), {}
        for refusal in error.refusals:
            there = [
                node for node in nodes if str(origin_of(node, self._direction == "backward")) == refusal.place
            ]
            named = [node for node in there if str(node.target) == refusal.operator]
            refused.update(dict.fromkeys(named or there, refusal.reason))
        return refused or dict.fromkeys(nodes, str(error).splitlines()[0])

    def _split(self, error: UnsupportedError) -> Callable[..., Any]:
        refused = self._refused(error)
        parts: dict[fx.Node, int] = {}
        reasons: dict[str, str] = {}
        for number, (is_refused, nodes) in enumerate(
            itertools.groupby(_operators(self._module), refused.__contains__)
        ):
            for node in nodes:
                parts[node] = number
                if is_refused:
                    reasons[f"submod_{number}"] = refused[node]

        def part_of(node: fx.Node) -> int:
            return parts[node] if node in parts else part_of(node.all_input_nodes[0])

        split = split_module(self._module, self._module, part_of, keep_original_order=True)
        for name, part in list(split.named_children()):
            if name in reasons:
                warnings.warn(str(self._note(part, "eager", reasons[name])), stacklevel=1)
            elif name.startswith("submod_"):
                delattr(split, name)
                setattr(split, name, PartitionedGraph(self._options, self._direction, part, self._name))
        return split
