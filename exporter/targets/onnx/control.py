"""Rules for branches, loops and custom calls."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

import onnx_ir

from exporter import ir
from exporter.passes.dead_code import remove_dead_code
from exporter.passes.stacks import stacks_of

from .builder import Builder, Tensor, annotate
from .emitter import emit_graph
from .table import rule

_DEFAULT_DOMAIN = "custom"


def _typed(tensors: Sequence[Tensor], values: Sequence[ir.Value]) -> list[tuple[Tensor, ir.TensorType]]:
    return [(tensor, value.type) for tensor, value in zip(tensors, values, strict=True)]


@rule("cond")
def _cond(
    b: Builder, flag: Tensor, *operands: Tensor, then: ir.Graph, otherwise: ir.Graph
) -> Sequence[Tensor]:
    def branch(region: ir.Graph) -> onnx_ir.Graph:
        inner = Builder(b.module, b)
        results = _typed(emit_graph(inner, region, operands), region.outputs)
        return inner.finish(b.module.fresh_name("branch"), [], results)

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    return b.add("If", [flag], branches, results=len(then.outputs))


@rule("while")
def _while(b: Builder, *operands: Tensor, test: ir.Graph, body: ir.Graph) -> Sequence[Tensor]:
    def parameter(stem: str, shape: ir.Shape, dtype: ir.DType) -> Tensor:
        return annotate(Tensor(name=b.module.fresh_name(stem)), shape, dtype)

    loop, metadata = b.node, b.metadata
    # A Loop copies what it carries in every step, so the rows of a stack leave as scan outputs.
    stacks = stacks_of(loop)
    kept = [place for place in range(len(body.outputs)) if place not in stacks]
    rows = [stack.row for stack in stacks.values()]
    step = remove_dead_code(dataclasses.replace(body, outputs=[*(body.outputs[at] for at in kept), *rows]))
    counters = [parameter("iteration", (), ir.DType.I64), parameter("running", (), ir.DType.BOOL)]
    carried = [parameter("carried", body.inputs[at].shape, body.inputs[at].dtype) for at in kept]

    def arguments(state: Sequence[Tensor]) -> list[Tensor]:
        changed = dict(zip(kept, state, strict=False))
        return [changed.get(place, operand) for place, operand in enumerate(operands)]

    inner = Builder(b.module, b)
    results = emit_graph(inner, step, arguments(carried))
    again = emit_graph(inner, test, arguments(results))
    outputs = _typed([*again, *results], [*test.outputs, *step.outputs])
    graph = inner.finish(b.module.fresh_name("body"), [*counters, *carried], outputs)
    # A Loop tests at the end of its body, so the first test goes before it. It is built last, or the body
    # would see the sizes that it defines.
    (enter,) = emit_graph(b, test, operands)
    b.metadata = metadata
    finals = b.add(
        "Loop", [None, enter, *(operands[at] for at in kept)], {"body": graph}, results=len(results)
    )
    found = dict(zip([*kept, *stacks], finals, strict=True))
    for place, stack in stacks.items():
        found[place] = b.Reshape(found[place], loop.outputs[place].shape, allowzero=1)
        if stack.backwards:
            found[place] = b.Slice(found[place], [-1], [-(2**63)], [0], [-1])
    return [found[place] for place in sorted(found)]


def _attribute(item: object) -> object:
    """Numbers, strings and lists of one of them are attributes as they are. Other data is JSON."""
    parts = item if isinstance(item, (list, tuple)) else [item]
    if parts and any(all(isinstance(part, kind) for part in parts) for kind in (int, float, str)):
        return item
    return json.dumps(item, default=str)


@rule("custom_call")
def _custom_call(
    b: Builder,
    *operands: Tensor,
    name: str,
    results: Sequence[ir.TensorType],
    config: tuple[tuple[str, object], ...],
) -> Sequence[Tensor]:
    domain, _, op_type = name.rpartition("::" if "::" in name else ".")
    attributes = {key: _attribute(item) for key, item in config if item is not None}
    return b.add(op_type, operands, attributes, results=len(results), domain=domain or _DEFAULT_DOMAIN)
