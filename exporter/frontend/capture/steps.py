"""Traces a branch or a loop's body as a region, and its gradient as another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from exporter.frontend import torch_private
from exporter.frontend.raising import raising_nodes
from exporter.ir import Inexpressible

from . import regions
from .recorder import Recorder
from .regions import Control, Region, Tensors


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def differentiable(tensors: Sequence[Tensor]) -> Tensors:
    return [tensor for tensor in tensors if is_differentiable(tensor)]


def snapshot(tensor: Tensor) -> Tensor:
    """The tensor's present value, which later updates and autograd do not reach."""
    return torch_private.to_functional(torch_private.from_functional(tensor))


@dataclass
class Step:
    region: Region
    # The outer tensors that its results have a gradient for.
    sources: Tensors = field(default_factory=list)
    # From the inputs, then the results' cotangents, to the gradients of the inputs, then of the sources.
    # Only differentiable tensors have cotangents and gradients.
    pullback: Region | Exception | None = None

    @property
    def results(self) -> Tensors:
        return [node.meta["val"] for node in self.region.outputs]


@dataclass
class _Boundary:
    """The outer tensors that an open region has used."""

    graph: fx.Graph
    last_outer_number: int
    versions: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    # For each outer tensor that has a history, itself and the leaf that stands for it.
    leaves: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class StepTracer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._boundaries: list[_Boundary] = []

    @property
    def is_open(self) -> bool:
        return bool(self._boundaries)

    def _empty(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with torch_private.outside_the_trace(), self._recorder.fake_mode, torch.no_grad():
            return torch.empty(shape, dtype=dtype, device=self._recorder.device)

    def _placeholders(self, types: Sequence[tuple[Any, torch.dtype]]) -> tuple[list[fx.Node], Tensors]:
        fakes = [self._empty(*tensor_type) for tensor_type in types]
        nodes = [self._recorder.add_input(fake, self._recorder.graph) for fake in fakes]
        return nodes, [torch_private.to_functional(fake) for fake in fakes]

    def _region(self, inputs: list[fx.Node], results: Sequence[Tensor]) -> Region:
        outputs = [self._recorder.node_of(torch_private.from_functional(result)) for result in results]
        for node in outputs:
            node.meta["returned"] = True
        nodes = list(self._recorder.graph.nodes)
        return Region(inputs, regions.live_nodes(nodes, [*outputs, *raising_nodes(nodes)]), outputs)

    def admit(self, tensor: Tensor) -> Tensor:
        """The stand-in for a tensor that the user's function is about to use."""
        if not torch_private.is_functional(tensor):
            return tensor
        home = self._recorder.graph_of(torch_private.last_value(tensor))
        inside = [boundary for boundary in self._boundaries if self._recorder.encloses(home, boundary.graph)]
        if not inside:
            return tensor
        with self._recorder.resuming(home):  # Updates through its views are applied where they were made.
            torch_private.from_functional(tensor)
        inside[0].versions.setdefault(id(tensor), (tensor, torch_private.version_of(tensor)))
        history = tensor.grad_fn
        if history is None or torch_private.autograd_number(history) > inside[0].last_outer_number:
            return tensor
        if id(tensor) not in inside[0].leaves:
            inside[0].leaves[id(tensor)] = tensor, snapshot(tensor).requires_grad_()
        return self.admit(inside[0].leaves[id(tensor)][1])

    def trace(self, function: Callable[..., Tensors], like: Sequence[tuple[Any, torch.dtype]]) -> Step:
        """For arguments of those shapes and dtypes. The pullback is traced when gradients are on."""
        with self._recorder.region() as graph:
            nodes, inputs = self._placeholders(like)
            for tensor in differentiable(inputs):
                tensor.requires_grad_(torch.is_grad_enabled())
            boundary = _Boundary(graph, torch_private.latest_autograd_number())
            boundary.versions = {id(tensor): (tensor, torch_private.version_of(tensor)) for tensor in inputs}
            self._boundaries.append(boundary)
            try:
                results = function(*inputs)
            finally:
                self._boundaries.pop()
            if any(
                torch_private.version_of(tensor) != version for tensor, version in boundary.versions.values()
            ):
                raise Inexpressible("a branch or a loop's body writes to a tensor that it did not make")
            step = Step(self._region(nodes, results))
            if torch.is_grad_enabled():
                self._add_pullback(step, boundary, inputs, results)
        return step

    def _add_pullback(self, step: Step, boundary: _Boundary, inputs: Tensors, results: Tensors) -> None:
        own, results = differentiable(inputs), differentiable(results)
        outer = [
            leaf
            for leaf in leaves_under(results)
            if self._recorder.graph_of(torch_private.last_value(leaf)) is not boundary.graph
        ]
        originals = {id(leaf): original for original, leaf in boundary.leaves.values()}
        step.sources = [originals.get(id(leaf), leaf) for leaf in outer]
        nodes, cotangents = self._placeholders([(result.shape, result.dtype) for result in results])
        flowing = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
        leaves = [*own, *outer]
        found: Sequence[Tensor | None] = [None] * len(leaves)
        try:
            if flowing and leaves:
                ends, seeds = zip(*flowing, strict=True)
                found = torch.autograd.grad(ends, leaves, seeds, allow_unused=True, retain_graph=True)
        except Exception as error:  # The failure matters only if the gradient is asked for.
            step.pullback = error
            return
        gradients = [
            torch.zeros_like(leaf) if gradient is None else gradient
            for leaf, gradient in zip(leaves, found, strict=True)
        ]
        step.pullback = self._region([*step.region.inputs, *nodes], gradients)

    def emit(
        self, control: Control, arguments: Sequence[Any], like: Sequence[tuple[Any, torch.dtype]]
    ) -> Tensors:
        """Add a node whose results have those shapes and dtypes."""

        def unwrapped(item: Any) -> Any:
            return torch_private.from_functional(item) if isinstance(item, Tensor) else item

        arguments = [
            [*map(unwrapped, argument)] if isinstance(argument, list) else unwrapped(argument)
            for argument in arguments
        ]
        outer = [
            node for argument in arguments if isinstance(argument, Region) for node in argument.outer_nodes()
        ]
        fakes = [self._empty(*tensor_type) for tensor_type in like]
        self._recorder.record(control, arguments, {"outer": outer}, fakes, control.__name__)
        return [torch_private.to_functional(fake) for fake in fakes]

    def call(self, region: Region | Exception | None, operands: Sequence[Tensor]) -> Tensors:
        if not isinstance(region, Region):
            raise region or Inexpressible("a branch or a loop was traced without gradients")
        return self.emit(
            regions.call, [region, list(operands)], types_of(node.meta["val"] for node in region.outputs)
        )


def types_of(tensors: Any) -> list[tuple[Any, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def leaves_under(results: Tensors) -> Tensors:
    pending = [result.grad_fn for result in results if result.grad_fn is not None]
    seen, leaves = set(pending), []
    while pending:
        node = pending.pop()
        leaves += [node.variable] if node.name().endswith("AccumulateGrad") else []
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return leaves
