"""Takes the first `quantize` and the last `dequantize` out of a graph, whose caller then works in levels."""

from __future__ import annotations

from exporter import ir
from exporter.artifact.manifest import Quantization
from exporter.ir import DType, TensorType, Value

from .. import optimize
from ..folding import splat_of
from ..rewrite import copy_nodes
from .products import levels_of

# By an input's name, or by an output's position.
Boundary = dict[str | int, Quantization]


def take_levels(graph: ir.Graph, found: Boundary) -> ir.Graph:
    """Fills `found`. An input or an output that is not quantised in just one way stays as it is."""
    result, new = ir.Graph(graph.scope), {}
    with ir.building(result):
        for value in graph.inputs:
            grids = {_grid(node) for node in _readers(graph, value)}
            if len(grids) == 1 and (grid := grids.pop()) and value not in graph.outputs:
                found[value.name] = grid
                levels = result.add_input(TensorType(value.shape, DType.I8), value.name)
                parameters = ir.constant(grid.scale, DType.F32), ir.constant(grid.zero_point, DType.I8)
                new[value] = ir.dequantize(levels, *parameters)
            else:
                new[value] = result.add_input(value.type, value.name)
        for place, value in enumerate(copy_nodes(graph, new)):
            if (behind := levels_of(value)) and not behind.scale.rank and (scale := splat_of(behind.scale)):
                found[place], value = Quantization(scale, behind.zero), behind.values
            result.outputs.append(value)
    return optimize(result)


def _readers(graph: ir.Graph, value: Value) -> list[ir.Node]:
    """The nodes that read the value, or a view of it."""
    users = [node for node in graph.nodes if value in node.inputs]
    return [
        each
        for node in users
        for each in (_readers(graph, node.output) if node.has(ir.Trait.VIEW) else [node])
    ]


def _grid(node: ir.Node) -> Quantization | None:
    if not node.is_a("quantize") or node.output.dtype not in (DType.I8, DType.U8):
        return None
    scale, zero = map(splat_of, node.inputs[1:])
    if scale is None or zero is None:
        return None
    shift = 128 * (node.output.dtype is DType.U8)
    return Quantization(scale, int(zero) - shift, node.attrs["low"] - shift, node.attrs["high"] - shift)
