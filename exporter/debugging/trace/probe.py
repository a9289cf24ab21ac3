"""One call of a captured graph. Any node's value can be taken from the runtime or from eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from exporter.artifact.call_checks import check_call
from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.artifact.trees import Tree
from exporter.checking.arithmetic import Perturbed, in_float64
from exporter.checking.baseline import PERTURBED_RUNS
from exporter.checking.calls import as_array
from exporter.checking.compare import PASS, Comparison, compare, is_exact
from exporter.checking.plain_kernels import better_of, depends_on_kernels, plain_kernels
from exporter.checking.tolerance import Evidence, coarser, typical_and_scale
from exporter.compiler.precision import operator_name
from exporter.compiler.stages import Stages, collector_paused
from exporter.execution.compiled import CompiledProgram
from exporter.execution.program import Program
from exporter.frontend.capture import Slot
from exporter.frontend.capture.regions import live_nodes
from exporter.frontend.capture.replay import Replay
from exporter.frontend.tensors import dtype_name, to_array
from exporter.passes.checks import drop_checks
from exporter.runtimes import get_runtime

from .nodes import origin_of


class Probe:
    """`given` has the inputs and the cotangents by name, and `state` what earlier calls have updated."""

    def __init__(
        self,
        stages: Stages,
        given: Mapping[str, Tensor],
        runtime: Any = None,
        options: Mapping[str, str] | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.stages, self.captured = stages, stages.captured
        self.runtime, self.options = get_runtime(runtime, stages.target.format), dict(options or {})
        self.precision = stages.precision.dtype.value if stages.precision else None
        self._computed_in = self.precision  # Or what the runtime computes in, if that is coarser.
        self._given = {name: tensor.detach() for name, tensor in given.items()}
        self._state = dict(state or {})
        arrays = {
            slot.name: to_array(given[slot.name]) for slot in self.captured.inputs if slot.role == Role.INPUT
        }
        self._sizes = check_call(stages.manifest_of(stages.lowered).signature, arrays)

    def tensor_nodes(self) -> list[fx.Node]:
        """The tensors that the results depend on, in order."""
        nodes = live_nodes(list(self.captured.graph.nodes), [slot.node for slot in self.captured.outputs])
        return [
            node
            for node in nodes
            if isinstance(node.meta["val"], Tensor) and node in self.stages.lowering.values
        ]

    def gradient_nodes(self) -> set[fx.Node]:
        """What grows with the loss scale. The backward pass also moves and recomputes forward values."""
        found = {slot.node for slot in self.captured.inputs if slot.role == Role.COTANGENT}
        for node in self.captured.graph.nodes:
            origin = origin_of(node)
            is_seed = origin.full_precision and operator_name(origin.aten) == "full_like"
            if is_seed or not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return {node for node in found if origin_of(node).backward}

    def replay(self) -> Replay:
        slots = self.captured.inputs
        tensors = [
            self._given[slot.name] if slot.role in CALLER_ROLES else self._state.get(slot.name, slot.value)
            for slot in slots
        ]
        return Replay(
            self.captured, [tensor.detach() for tensor in tensors if tensor is not None], self._sizes
        )

    def in_eager(self, node: fx.Node) -> Tensor:
        run = self.replay()
        return next(run.values[node] for reached in run if reached is node)

    def on_runtime(self, nodes: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, Tensor]]:
        """Exports the graph with just these nodes as its results, and runs that."""
        outputs = [Slot(f"node/{node.name}", Role.OUTPUT, node) for node in nodes]
        tree: Tree = {"kind": "dict", "items": [(slot.name, {"tensor": slot.name}) for slot in outputs]}
        options, target = self.stages.options, self.stages.target
        if target.limits.takes_levels:  # A probed value is float, which such a target does not give.
            options = dataclasses.replace(options, target=target.format, target_options={})
        stages = Stages(
            dataclasses.replace(self.captured, outputs=outputs, results=tree),
            options,
            self.stages.shared_state,
        )
        stages.is_part = True
        stages.weights, stages.size_ranges = self.stages.weights, self.stages.size_ranges
        stages.embedded = self.stages.embedded
        # A wrong value may fail a later check, which would hide the very values that show the fault.
        stages.lowering = dataclasses.replace(stages.lowering, graph=drop_checks(stages.lowered))
        with collector_paused():
            artifact = Program.of(stages).artifact
        compiled = CompiledProgram(artifact, self.runtime.load(artifact, self.options))
        self._computed_in = coarser(self.precision, compiled.precision)
        compiled.state.update(self._state)
        results = compiled.run_named(self._given)
        return ((slot.node, results.pop(slot.name)) for slot in outputs)

    def judge(
        self, actual: Tensor, compute: Callable[[], Tensor], expected: Tensor | None = None
    ) -> Comparison:
        """The check's comparison, for a tensor that `compute` makes in eager."""
        found = self._compare(actual, compute, compute() if expected is None else expected)
        if found.verdict == PASS or not depends_on_kernels(compute):
            return found
        with plain_kernels():
            return better_of(found, self._compare(actual, compute, compute()))

    def _compare(self, actual: Tensor, compute: Callable[[], Tensor], expected: Tensor) -> Comparison:
        values, evidence = (
            as_array(actual),
            Evidence(as_array(expected), dtype_name(expected.dtype), self._computed_in),
        )
        found = compare(values, evidence.expectation())
        if found.verdict == PASS or actual.shape != expected.shape:
            return found
        scale = 0.0
        if not is_exact(values.dtype):
            scale = typical_and_scale(evidence.eager)[1]
            evidence.add_reference(_attempt(compute, in_float64()))
        for run in range(PERTURBED_RUNS):
            # Operands are moved too, since a runtime may compute on others than those that it shows.
            if (moved := _attempt(compute, Perturbed(run, self._computed_in or "float32"))) is not None:
                evidence.add_perturbed(moved)
            if run % 2 and (found := compare(values, evidence.expectation(scale))).verdict == PASS:
                break
        return found


def _attempt(compute: Callable[[], Tensor], arithmetic: AbstractContextManager[object]) -> np.ndarray | None:
    """None where other arithmetic takes a value out of an operator's domain. That keeps limits tight."""
    try:
        with arithmetic, torch.no_grad():
            return as_array(compute())
    except (RuntimeError, TypeError, IndexError):
        return None
