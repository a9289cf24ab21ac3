"""Takes float64 out of a graph whose model has none, since most accelerators lack it.

Lowering follows PyTorch, which computes an optimizer's coefficients and a few kernels in float64.
"""

from __future__ import annotations

from collections.abc import Iterator

from exporter import ir
from exporter.departures import ExactnessRule
from exporter.ir import DType, Trait, Value

from .dead_code import remove_dead_code
from .folding import known_value
from .limits.narrowing import keep_meaning, narrow
from .rewrite import Rewritten, rewrite_nodes

FLOAT64_KERNELS = ExactnessRule(
    "float64-kernels",
    "In float32, `cumprod` could overflow in a stretch where no running product does, and `igamma` would "
    "lose most of its digits. A dynamic float `arange` or Fourier transform, and arithmetic on Python's "
    "floats that cancels or is compared or rounded (as in RAdam), would come out otherwise.",
    "Those few steps in float64, as PyTorch computes them.",
    "`cumprod`, `igamma`, dynamic ranges and transforms, and Python's floats have float32's range and digits",
    needs={target: ["float64"] for target in ("stablehlo", "onnx", "linalg")},
)
_NARROWED = {DType.F64: DType.F32}
_LARGEST_TABLE = 1 << 18


def remove_float64(graph: ir.Graph) -> ir.Graph:
    if not any(map(_is_wide, graph.nodes)):
        return graph
    graph = _with_tables(graph)
    steps = {node for part in _parts(graph) for node in part if node.origin.full_precision}
    graph = remove_dead_code(rewrite_nodes(graph, steps, lambda _, node: keep_meaning(node, _NARROWED)))
    chosen = {
        node for part in _parts(graph) if _is_harmless(part) or not FLOAT64_KERNELS.applies() for node in part
    }
    return narrow(graph, _NARROWED, chosen) if chosen else graph


def _wide_values(node: ir.Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.dtype is DType.F64]


def _is_wide(node: ir.Node) -> bool:
    return bool(_wide_values(node)) or any(_is_wide(inner) for part in node.regions for inner in part.nodes)


def _with_tables(graph: ir.Graph) -> ir.Graph:
    """What is computed in float64 from no input, such as a float `arange`, becomes a constant."""

    def tabulated(old: ir.Node, _: ir.Node) -> Rewritten:
        array = known_value(old.output)
        return None if array is None else ir.constant(array)

    exits = {
        node
        for node in graph.walk()
        if node.is_a("convert")
        and node.inputs[0].dtype is DType.F64
        and node.output.type.is_static
        and 1 < int(node.output.numel) <= _LARGEST_TABLE
    }
    return remove_dead_code(rewrite_nodes(graph, exits, tabulated))


def _parts(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """The groups of nodes that float64 values connect, but for those that reach an argument or a result."""
    touching: dict[Value, list[ir.Node]] = {}
    wide = [node for node in graph.nodes if _is_wide(node)]
    for node in wide:
        for value in _wide_values(node):
            touching.setdefault(value, []).append(node)
    entry, seen = {*graph.inputs, *graph.outputs}, set[ir.Node]()
    for first in wide:
        part = [] if first in seen else [first]
        seen.add(first)
        for node in part:  # The list grows.
            for value in _wide_values(node):
                fresh = [other for other in dict.fromkeys(touching.pop(value, ())) if other not in seen]
                seen.update(fresh)
                part += fresh
        is_inner = all(entry.isdisjoint(_wide_values(node)) for node in part)
        if part and is_inner and not any(node.is_a("bitcast", "custom_call") for node in part):
            yield part


def _is_harmless(part: list[ir.Node]) -> bool:
    """Whether float32 changes the results by only a few roundings."""
    for node in part:
        to_whole = node.is_a("convert") and not node.output.dtype.is_float
        if (
            to_whole
            or node.regions
            or node.has(Trait.COMPARISON)
            or node.is_a("floor", "ceil", "round", "rem")
        ):
            return False
        is_scalar_factor = all(value.numel == 1 for value in node.outputs) and not node.is_a("add", "sub")
        if not (node.origin.full_precision or is_scalar_factor):
            return False
    return True
