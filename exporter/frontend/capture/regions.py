"""The nodes of a captured graph that run other nodes: branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from exporter.frontend import torch_private
from exporter.frontend.tensors import SYMBOLIC

Tensors = list[torch.Tensor]


def mutates(node: fx.Node) -> bool:
    return (
        isinstance(node.target, torch_private.OpOverload) and torch_private.schema_of(node.target).is_mutable
    )


def defines_symbols(node: fx.Node) -> bool:
    result = node.meta.get("val")
    is_foreign = getattr(node.target, "namespace", "aten") != "aten" or isinstance(node.target, Control)
    if not is_foreign and torch.Tag.dynamic_output_shape not in getattr(node.target, "tags", ()):
        return isinstance(result, SYMBOLIC)
    results = result if isinstance(result, (list, tuple)) else [result]
    return any(
        isinstance(size, torch.SymInt) and size.node.hint is None
        for result in results
        if isinstance(result, torch.Tensor)
        for size in result.shape
    )


def live_nodes(nodes: Sequence[fx.Node], results: Iterable[fx.Node]) -> list[fx.Node]:
    """Symbolic numbers are used by name and not by edge, so a node that may define one always stays."""
    live = set(results)
    for node in reversed(nodes):
        if node in live or defines_symbols(node) or mutates(node):
            live.add(node)
            live.update(node.all_input_nodes)
    return [node for node in nodes if node in live and node.op not in ("placeholder", "output")]


@dataclass(eq=False)
class Region:
    """A function of tensors. Its nodes may also use those of the graphs around it."""

    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]

    def outer_nodes(self) -> list[fx.Node]:
        own = {*self.inputs, *self.nodes}
        used = (*(operand for node in self.nodes for operand in node.all_input_nodes), *self.outputs)
        return list(dict.fromkeys(node for node in used if node not in own))

    def __repr__(self) -> str:
        """The same for two traces that did the same."""
        numbers = {node: index for index, node in enumerate((*self.inputs, *self.nodes, *self.outer_nodes()))}
        steps = [
            (node.target, fx.map_arg((node.args, node.kwargs), numbers.get), node.meta.get("constant"))
            for node in self.nodes
            if node.target is not operator.getitem
        ]
        return f"Region({steps} -> {[numbers[node] for node in self.outputs]})"


class Control:
    """The target of a node that gives a list of tensors. A call is its meaning, with regions as functions.

    The node's keyword `outer` lists the nodes that its regions use from outside.
    """

    def __init__(self, meaning: Callable[..., Tensors]) -> None:
        self.meaning = meaning
        self.__name__ = meaning.__name__

    def __call__(self, *args: Any, outer: Any) -> Tensors:
        return self.meaning(*args)

    def __repr__(self) -> str:
        return f"higher_order.{self.__name__}"


@Control
def call(region: Any, operands: Tensors) -> Tensors:
    return region(*operands)


@Control
def cond(flag: Any, then: Any, otherwise: Any, operands: Tensors) -> Tensors:
    return (then if flag else otherwise)(*operands)


@Control
def while_loop(test: Any, body: Any, carried: Tensors) -> Tensors:
    while test(*carried)[0]:
        carried = body(*carried)
    return list(carried)


@Control
def scan(body: Any, carried: Tensors, sequences: Tensors, reverse: bool) -> Tensors:
    """The body maps the carried tensors and a slice of each sequence to new ones and slices of results."""
    order = -1 if reverse else 1
    count, slices = len(carried), []
    for index in range(len(sequences[0]))[::order]:
        results = body(*carried, *(sequence[index] for sequence in sequences))
        carried = results[:count]
        slices.append(results[count:])
    return [*carried, *(torch.stack(parts[::order]) for parts in zip(*slices, strict=True))]
