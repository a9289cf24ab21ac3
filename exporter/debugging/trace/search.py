"""Finds the first node that diverges.

Each node is judged on the runtime's own operands, so an inherited error does not count against it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from exporter._support.progress import announce
from exporter.checking.calls import as_array
from exporter.checking.compare import WRONG, distances
from exporter.frontend.capture.regions import live_nodes
from exporter.frontend.capture.replay import Replay

from .findings import Divergence, NodeRow, Trace
from .nodes import operator_node, origin_of
from .probe import Probe
from .reproducer import Reproducer

# One run of the program exposes about this much, which bounds the memory that a trace takes.
CHUNK_BYTES = 256 << 20
_LONGEST_REPRODUCER = 32


def trace(probe: Probe, suspects: Sequence[fx.Node] = ()) -> Trace:
    """`suspects` are results that the check found wrong. They are bisected if no exposed node diverges."""
    found = Trace()
    first: tuple[fx.Node, str] | None = None
    for node, row, detail in _rows(probe):
        found.rows.append(row)
        first = first or ((node, detail) if row.verdict == WRONG else None)
    if first:
        announce("running the diverging node alone")
        reproducer, is_alone = _reproduce(probe, first[0])
        found.divergence = Divergence(
            origin_of(first[0]), "own" if is_alone else "context", first[1], reproducer
        )
    elif suspects:
        found.divergence = _bisect(probe, suspects[0])
    return found


def _chunks(nodes: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    chunk: list[fx.Node] = []
    total = 0
    for node in nodes:
        fake = node.meta["val"]
        count = fake.numel()
        total += (count if isinstance(count, int) else count.node.hint or 0) * fake.element_size()
        chunk.append(node)
        if total >= CHUNK_BYTES or node is nodes[-1]:
            yield chunk
            chunk, total = [], 0


def _largest_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(distances(as_array(actual), as_array(expected)).max(initial=0))


def _on_operands(run: Replay, node: fx.Node, operands: dict[fx.Node, Any]) -> Tensor:
    maker = operator_node(node)
    result = run.compute(maker, operands)
    return result if maker is node else result[node.args[1]]


def _like(tensor: Tensor, eager: Tensor) -> Tensor:
    """The graph's views assume eager's strides."""
    if tensor.shape != eager.shape or tensor.stride() == eager.stride():
        return tensor
    return eager if torch.equal(tensor, eager) else torch.empty_like(eager).copy_(tensor)


def _rows(probe: Probe) -> Iterator[tuple[fx.Node, NodeRow, str]]:
    nodes = probe.tensor_nodes()
    wanted, chunks, run = set(nodes), _chunks(nodes), probe.replay()
    gradients = probe.gradient_nodes()
    half = probe.precision and getattr(torch, probe.precision)
    ahead: dict[fx.Node, Tensor] = {}  # The runtime's values of the nodes to come,
    exposed: dict[fx.Node, Tensor] = {}  # and of the earlier ones that are still needed.
    operands: dict[fx.Node, Any] = {}
    done = 0
    for node in run:
        if operator_node(node) is node:
            for gone in exposed.keys() - run.values.keys():
                del exposed[gone]
            operands = {
                operand: exposed.get(operand, run.values[operand]) for operand in node.all_input_nodes
            }
        if node not in wanted:
            continue
        if not ahead:
            announce(f"tracing node {done + 1} of {len(nodes)}")
            ahead = dict(probe.on_runtime(next(chunks)))
        done += 1
        eager = run.values[node]
        actual = exposed[node] = _like(ahead.pop(node), eager)
        row = NodeRow.of(node, eager)
        row.is_gradient = node in gradients
        if half:
            row.note_range(eager, half)
        row.error = _largest_error(actual, eager)
        compute = functools.partial(_on_operands, run, node, operands)
        try:
            # A strided view may read memory that its operand, as the runtime gives it, does not have.
            expected = eager if "as_strided" in row.origin.aten else compute()
        except (RuntimeError, IndexError):  # An earlier fault has made the operands invalid.
            row.verdict = "inconclusive"
            yield node, row, ""
            continue
        comparison = probe.judge(actual, compute, expected)
        row.own_error, row.verdict = _largest_error(actual, expected), comparison.verdict
        yield node, row, comparison.detail


def _ancestors(probe: Probe, node: fx.Node) -> list[fx.Node]:
    """The operators that the node depends on, in order, ending with the node itself."""
    nodes = list(probe.captured.graph.nodes)
    return [
        ancestor
        for ancestor in live_nodes(nodes[: nodes.index(node) + 1], [node])
        if ancestor.op == "call_function"
    ]


def _reproduce(probe: Probe, node: fx.Node) -> tuple[Reproducer | None, bool]:
    """The fewest nodes up to `node` that fail by themselves, and whether its operator fails alone."""
    ancestors, chosen = _ancestors(probe, node), {node, operator_node(node)}
    alone = True
    while len(chosen) <= _LONGEST_REPRODUCER:
        reproducer = Reproducer.of(probe, [ancestor for ancestor in ancestors if ancestor in chosen])
        if reproducer is None or reproducer.fails(probe):
            return reproducer, alone
        makers = {
            operand for known in chosen for operand in known.all_input_nodes if operand.op == "call_function"
        }
        if makers <= chosen:
            break
        chosen |= makers | set(map(operator_node, makers))
        alone = False
    return None, False


def _bisect(probe: Probe, result: fx.Node) -> Divergence:
    """Each trial has one result, so that all that comes before it can be fused as in the real program."""

    def fault_at(node: fx.Node) -> str:
        announce(f"bisecting: trying {node.name} as the only result")
        ((_, actual),) = probe.on_runtime([node])
        comparison = probe.judge(actual, lambda: probe.in_eager(node))
        return comparison.detail if comparison.verdict == WRONG else ""

    tensors = set(probe.tensor_nodes())
    detail = fault_at(result) if result in tensors else ""
    if not detail:
        return Divergence(
            origin_of(result),
            "hidden",
            "the result is wrong only when it is computed together with the program's other results",
        )
    candidates = [node for node in _ancestors(probe, result)[:-1] if node in tensors]
    while candidates:
        middle = candidates[len(candidates) // 2]
        before = set(_ancestors(probe, middle))
        if found := fault_at(middle):
            result, detail = middle, found
        candidates = [node for node in candidates if node is not middle and (node in before) == bool(found)]
    return Divergence(origin_of(result), "hidden", detail, _reproduce(probe, result)[0])
