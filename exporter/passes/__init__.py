"""Passes from IR to IR."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir

from .checks import prove_checks
from .common_subexpressions import merge_common_subexpressions
from .dead_code import remove_dead_code
from .equal_terms import vary_terms
from .folding import fold
from .fusion import fuse
from .legalize import legalize
from .manager import Pass, PassRun, passes_through, run_passes
from .padding import pad_to_bounds
from .reported_sizes import report_sizes, sizes_to_report
from .rewrite import Rewritten, rewrite
from .shared_prefixes import unshare_prefixes
from .simplify import simplify
from .single_element_windows import slice_single_element_windows
from .stacks import mark_row_writes

__all__ = [
    "FUSE",
    "MARK_ROW_WRITES",
    "OPTIMIZATIONS",
    "PROVE_CHECKS",
    "SLICE_WINDOWS",
    "UNSHARE_PREFIXES",
    "VARY_TERMS",
    "Pass",
    "PassRun",
    "fuse",
    "legalize",
    "optimize",
    "pad_to_bounds",
    "passes_through",
    "remove_dead_code",
    "report_sizes",
    "rewrite",
    "run_passes",
    "sizes_to_report",
    "unshare_prefixes",
]


def _simplify_and_fold(graph: ir.Graph, allowed: Callable[[ir.Node], bool] | None = None) -> ir.Graph:
    def improve(node: ir.Node) -> Rewritten:
        built = ir.cursor().graph.nodes
        mark = len(built)
        result = simplify(node)
        if result is None:
            result = fold(node)
        return result if allowed is None or all(map(allowed, built[mark:])) else None

    return rewrite(graph, improve, again=True)


def optimize(graph: ir.Graph, allowed: Callable[[ir.Node], bool] | None = None) -> ir.Graph:
    """OPTIMIZATIONS as one function. With `allowed`, no rewrite brings in a node that `allowed` rejects."""
    return remove_dead_code(merge_common_subexpressions(_simplify_and_fold(graph, allowed)))


OPTIMIZATIONS = (
    Pass("simplify", _simplify_and_fold),
    Pass("merge-subexpressions", merge_common_subexpressions),
    Pass("remove-dead-code", remove_dead_code),
)
PROVE_CHECKS = Pass("prove-checks", prove_checks)
FUSE = Pass("fuse", fuse)
UNSHARE_PREFIXES = Pass("unshare-prefixes", unshare_prefixes)
SLICE_WINDOWS = Pass("slice-single-element-windows", slice_single_element_windows)
VARY_TERMS = Pass("vary-terms", vary_terms)
MARK_ROW_WRITES = Pass("mark-row-writes", mark_row_writes)
