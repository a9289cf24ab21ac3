"""The entry function's own arguments and results, within a target's limits."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.errors import Refusal, UnsupportedError

from ..rewrite import revisit
from .declaration import Limits


def refuse_dynamic_sizes(graph: ir.Graph, target: str) -> None:
    if dynamic := [value for value in graph.inputs if not value.type.is_static]:
        reason = f"{target} has only static shapes"
        refusals = [Refusal("dynamic shapes", reason, f"{value.name}: {value.type}") for value in dynamic]
        raise UnsupportedError.listing(refusals, "Export once for each size, or try another target.")


def adapt_entry(graph: ir.Graph, limits: Limits) -> ir.Graph:
    """The same computation, between arguments and results of the types that the target can pass."""

    def passed(type: ir.TensorType) -> ir.TensorType:
        return ir.TensorType(limits.entry_shape(type.shape), limits.passed_as.get(type.dtype, type.dtype))

    if all(passed(value.type) == value.type for value in (*graph.inputs, *graph.outputs)):
        return graph
    result = ir.Graph(graph.scope)
    with ir.building(result) as cursor:
        new = {
            value: _as_type(result.add_input(passed(value.type), value.name), value.type)
            for value in graph.inputs
        }
        mark = len(result.nodes)
        result.nodes += [
            ir.Node(node.op, tuple(new.get(x, x) for x in node.inputs), node.attrs, node.origin, node.outputs)
            for node in graph.nodes
        ]
        for value in revisit(mark, [new.get(output, output) for output in graph.outputs], lambda _: None):
            cursor.origin = value.node.origin if value.node else ir.Origin()
            result.outputs.append(_as_type(value, passed(value.type)))
    return result


def _as_type(value: ir.Value, type: ir.TensorType) -> ir.Value:
    if value.numel != type.numel:  # One is empty, and the other is its placeholder.
        return ir.constant(np.zeros([int(size) for size in type.shape], type.dtype.numpy))
    return ir.convert(ir.reshape(value, type.shape), type.dtype)
