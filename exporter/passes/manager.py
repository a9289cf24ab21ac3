"""Runs a pipeline: a list of named functions from a graph to a graph."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from exporter import ir
from exporter.errors import UsageError

# With this environment variable set to 1, the graph is verified after every pass.
VERIFY_VARIABLE = "EXPORT_MLIR_VERIFY_PASSES"


@dataclass(frozen=True)
class Pass:
    """`run` gives a new graph, or its argument if it works in place or has nothing to do."""

    name: str
    run: Callable[[ir.Graph], ir.Graph] = field(repr=False)


@dataclass(frozen=True)
class PassRun:
    """The record of one pass. `nodes` counts the graph that it gave, without the nodes inside regions."""

    name: str
    seconds: float
    nodes: int


def run_passes(pipeline: Sequence[Pass], graph: ir.Graph, log: list[PassRun] | None = None) -> ir.Graph:
    """The graph after the last pass. Each pass that finishes is appended to `log`."""
    verifies = os.environ.get(VERIFY_VARIABLE) == "1"
    for step in pipeline:
        start = time.perf_counter()
        graph = step.run(graph)
        if log is not None:
            log.append(PassRun(step.name, time.perf_counter() - start, len(graph.nodes)))
        if verifies:
            _verify_after(step, graph)
    return graph


def passes_through(pipeline: Sequence[Pass], name: str) -> Sequence[Pass]:
    """The start of the pipeline, up to and including the pass with this name."""
    names = [step.name for step in pipeline]
    if name not in names:
        raise UsageError(f"unknown pass {name!r}; the passes are {', '.join(names)}")
    return pipeline[: names.index(name) + 1]


def _verify_after(step: Pass, graph: ir.Graph) -> None:
    scope = graph.scope
    guards, assumptions = len(scope.guards), len(scope.assumptions)
    try:
        ir.verify(graph)
    except ir.IRError as error:
        raise ir.IRError(f"the graph is ill-formed after the pass {step.name}: {error}") from error
    # Type rules can record guards, and the manifest must not depend on whether passes are verified.
    del scope.guards[guards:], scope.assumptions[assumptions:]
