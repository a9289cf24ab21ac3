"""Passes from IR to IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exporter import ir

from .common_subexpressions import merge_common_subexpressions
from .dead_code import remove_dead_code
from .folding import fold
from .fusion import fuse
from .legalize import legalize
from .padding import pad_to_bounds
from .reported_sizes import report_sizes, sizes_to_report
from .rewrite import rewrite
from .shared_prefixes import unshare_prefixes
from .simplify import simplify

__all__ = [
    "fuse",
    "legalize",
    "optimize",
    "pad_to_bounds",
    "remove_dead_code",
    "report_sizes",
    "rewrite",
    "sizes_to_report",
    "unshare_prefixes",
]


def optimize(graph: ir.Graph, allowed: Callable[[ir.Node], bool] | None = None) -> ir.Graph:
    """Fold, simplify, merge and prune. With `allowed`, no rewrite brings in a node that it rejects."""

    def improve(node: ir.Node) -> Any:
        built = ir.cursor().graph.nodes
        mark = len(built)
        result = simplify(node)
        if result is None:
            result = fold(node)
        return result if allowed is None or all(map(allowed, built[mark:])) else None

    return remove_dead_code(merge_common_subexpressions(rewrite(graph, improve, again=True)))
