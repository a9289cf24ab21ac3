"""Expands the shorthands that a target lacks, so that every later pass sees the operations inside them."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir

from . import optimize
from .legalize import own_expansion
from .rewrite import rewrite_nodes


def expand_shorthands(graph: ir.Graph, supports: Callable[[ir.Node], bool]) -> ir.Graph:
    lacking = {node for node in graph.walk() if node.has(ir.Trait.SHORTHAND) and not supports(node)}
    return optimize(rewrite_nodes(graph, lacking, lambda _, node: own_expansion(node))) if lacking else graph
