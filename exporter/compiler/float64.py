"""Refuses to narrow a model's own float64, which can cancel to nothing in float32."""

from __future__ import annotations

from exporter import ir
from exporter.artifact.manifest import CALLER_ROLES
from exporter.errors import Refusal, UnsupportedError
from exporter.frontend.capture import Captured
from exporter.ir import DType
from exporter.passes.legalize import refusal_of

_ADVICE = 'To compute float64 in float32, pass precision="f32" (--precision f32). Or try another target.'


def refuse_own_float64(graph: ir.Graph, captured: Captured, target: str) -> ir.Graph:
    """A weight that is only ever converted to float32 loses nothing, and neither does a folded constant."""
    own, reason = captured.own_float64, f"{target} has no float64"
    needed = {value for node in graph.nodes if not _rounds_to_float32(node) for value in node.inputs}
    needed.update(graph.outputs)
    refusals = [
        Refusal("float64", reason, slot.name)
        for slot, value in zip(captured.inputs, graph.inputs, strict=True)
        if slot.name in own.inputs and (slot.role in CALLER_ROLES or value in needed)
    ]
    refusals = refusals or [
        refusal_of(node, reason)
        for node in graph.walk()
        if any(value.dtype is DType.F64 for value in node.outputs) and own.covers(node.origin)
    ]
    if refusals:
        raise UnsupportedError.listing(refusals, _ADVICE)
    return graph


def _rounds_to_float32(node: ir.Node) -> bool:
    return node.is_a("convert") and node.output.dtype is DType.F32
