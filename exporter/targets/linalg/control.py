"""Branches and loops, in the scf dialect."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir import Node
from exporter.targets.mlir import RuleTable

from .emitter import Emitter

RULES = RuleTable()


def _cast_all(e: Emitter, tensors: Sequence[mlir.Value], values: Sequence[ir.Value]) -> list[mlir.Value]:
    return [e.cast(tensor, e.builder.type_of(value)) for tensor, value in zip(tensors, values, strict=True)]


def _inline(e: Emitter, graph: ir.Graph, arguments: Sequence[mlir.Value]) -> list[mlir.Value]:
    return e.graph(graph, _cast_all(e, arguments, graph.inputs))


@RULES("cond")
def _cond(
    e: Emitter, node: Node, flag: mlir.Value, *operands: mlir.Value, then: ir.Graph, otherwise: ir.Graph
) -> list[mlir.Value]:
    types = [e.builder.type_of(value) for value in node.outputs]
    operation = e.builder.operation("scf.if", types, [e.extract(flag, [])], regions=2)
    for region, graph in zip(operation.regions, (then, otherwise), strict=True):
        with e.block(region):
            e.builder.operation("scf.yield", [], _cast_all(e, _inline(e, graph, operands), node.outputs))
    return list(operation.results)


@RULES("while")
def _while(e: Emitter, node: Node, *operands: mlir.Value, test: ir.Graph, body: ir.Graph) -> list[mlir.Value]:
    carried, fixed = _cast_all(e, operands[: len(node.outputs)], node.outputs), operands[len(node.outputs) :]
    types = [value.type for value in carried]
    operation = e.builder.operation("scf.while", types, carried, regions=2)
    with e.block(operation.regions[0], types) as state:
        (flag,) = _inline(e, test, [*state, *fixed])
        e.builder.operation("scf.condition", [], [e.extract(flag, []), *state])
    with e.block(operation.regions[1], types) as state:
        e.builder.operation("scf.yield", [], _cast_all(e, _inline(e, body, [*state, *fixed]), node.outputs))
    return list(operation.results)
