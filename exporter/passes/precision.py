"""Makes a float32 graph compute in a half type, as PyTorch would run the same operators in that type.

What one aten operator hands to the next is stored in the half type. Inside an operator, sums and chains of
steps stay in float32. The graph's own arguments and results keep their types, and so do branches and loops.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from exporter import ir
from exporter.ir import Trait

_F32 = ir.DType.F32


def to_precision(
    graph: ir.Graph, half: ir.DType, exempt: Callable[[ir.Origin], bool], exact_inputs: Collection[str] = ()
) -> ir.Graph:
    """Nodes whose origin is `exempt` stay as they are, and the `exact_inputs` are never rounded."""
    users: dict[ir.Value, list[ir.Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            users.setdefault(value, []).append(node)
    outputs = set(graph.outputs)

    def is_handed_on(value: ir.Value, origin: ir.Origin) -> bool:
        """Whether the value leaves its aten operator. A statistic that is only a result stays exact."""
        if value in outputs and value not in users:
            return not any(source.name in exact_inputs for source in _sources(value, origin))
        return value in outputs or any(user.origin.fx_node != origin.fx_node for user in users.get(value, ()))

    def rounded(value: ir.Value) -> ir.Value:
        return value if _stored(value, half) is not None else ir.convert(ir.convert(value, half), _F32)

    def convert(old: ir.Node, inputs: list[ir.Value]) -> list[ir.Value]:
        origin = old.origin
        if exempt(origin) or old.is_a("constant", "custom_call") or old.regions:
            return ir.as_values(old.op(*inputs, **old.attrs))
        if old.is_a("dequantize"):  # A scale stays float32.
            return [rounded(old.op(*inputs))]
        if old.is_a("quantize"):
            return [old.op(rounded(inputs[0]), *inputs[1:], **old.attrs)]
        operands = [
            rounded(value)
            if value.dtype is _F32 and _comes_from_outside(was, origin, exact_inputs)
            else value
            for value, was in zip(inputs, old.inputs, strict=True)
        ]
        last = [value.dtype is _F32 and is_handed_on(value, origin) for value in old.outputs]
        halves = [_stored(value, half) if value.dtype is _F32 else value for value in operands]
        # Moving rounded elements gives the same in either type. A pad's fill may not be rounded yet.
        moves = old.has(Trait.MOVES_DATA) and not old.is_a("pad")
        narrow = moves or (
            all(last) and not old.has(Trait.ACCUMULATES) and not old.is_a("convert", "bitcast")
        )
        if (
            narrow
            and all(stored is not None for stored in halves)
            and any(value.dtype is _F32 for value in operands)
        ):
            results = ir.as_values(old.op(*halves, **old.attrs))  # type: ignore[arg-type]
            return [ir.convert(value, was.dtype) for value, was in zip(results, old.outputs, strict=True)]
        results = ir.as_values(old.op(*operands, **old.attrs))
        return [rounded(value) if is_last else value for value, is_last in zip(results, last, strict=True)]

    result = ir.Graph(graph.scope)
    new = {value: result.add_input(value.type, value.name) for value in graph.inputs}
    with ir.building(result) as cursor:
        for node in graph.nodes:
            cursor.origin = node.origin
            new.update(zip(node.outputs, convert(node, [new[value] for value in node.inputs]), strict=True))
    result.outputs = [new[value] for value in graph.outputs]
    return result


def _comes_from_outside(value: ir.Value, origin: ir.Origin, exact_inputs: Collection[str]) -> bool:
    return (
        value.name not in exact_inputs if value.node is None else value.node.origin.fx_node != origin.fx_node
    )


def _sources(value: ir.Value, origin: ir.Origin) -> list[ir.Value]:
    """The operands of the aten operator that the value is computed from."""
    found, pending, seen = [], [value], {value}
    while pending:
        node = (value := pending.pop()).node
        if node is None or node.origin.fx_node != origin.fx_node:
            found.append(value)
        else:
            pending += [operand for operand in node.inputs if operand not in seen]
            seen.update(node.inputs)
    return found


def _stored(value: ir.Value, half: ir.DType) -> ir.Value | None:
    """The half value that this one was widened from."""
    node = value.made_by("convert")
    return node.inputs[0] if node and node.inputs[0].dtype is half else None
