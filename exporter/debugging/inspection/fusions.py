"""Each elementwise group as a formula, with the memory traffic that running it as one loop saves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from exporter import ir
from exporter.ir import Trait
from exporter.passes.elementwise_groups import Group, elementwise_groups
from exporter.passes.folding import splat_of

from .costs import Meter
from .views import Index, element_of

_INFIX = ir.OpTable({
    "add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
})  # fmt: skip
_ELEMENTWISE_BATCH_NORM = ir.OPS["batch_norm"].variant(Trait.ELEMENTWISE)
_LONGEST_INLINED = 60


def fusion_groups(graph: ir.Graph, names: Mapping[ir.Value, str], meter: Meter) -> list[dict[str, Any]]:
    groups = elementwise_groups(_with_elementwise_batch_norm(graph))
    return [_describe(group, names, meter) for group in groups if len(group.nodes) > 1]


def _with_elementwise_batch_norm(graph: ir.Graph) -> ir.Graph:
    """With its statistics broadcast, a batch norm is elementwise. The values keep their identity."""
    result = ir.Graph(graph.scope, graph.inputs, [], graph.outputs)
    with ir.building(result):
        for node in graph.nodes:
            if node.is_a("batch_norm"):
                x, *vectors = node.inputs
                operands = [ir.broadcast(ir.along(vector, 1, x.rank), x.shape) for vector in vectors]
                node = ir.Node(_ELEMENTWISE_BATCH_NORM, (x, *operands), node.attrs, node.origin, node.outputs)
            result.nodes.append(node)
    return result


def _describe(group: Group, names: Mapping[ir.Value, str], meter: Meter) -> dict[str, Any]:
    """Apart, each member reads its operands and writes its result. Fused, only the group does."""
    index = tuple(f"i{axis}" for axis in range(len(group.shape)))
    made = {node.output for node in group.nodes}
    apart, reads = 0, dict[tuple[ir.Value, Index], int]()
    for node in group.nodes:
        operands = {element_of(value, index): meter.bytes_read(value) for value in node.inputs}
        operands = {read: size for read, size in operands.items() if not _is_literal(read[0])}
        apart += sum(operands.values()) + meter.bytes(node.output)
        reads |= {read: size for read, size in operands.items() if read[0] not in made}
    fused, last = sum(reads.values()) + sum(map(meter.bytes, group.outputs)), group.nodes[-1]
    return {
        "results": [names[value] for value in group.outputs],
        "type": str(last.output.type),
        "module": last.origin.module,
        "backward": last.origin.backward,
        "nodes": [names[node.output] for node in group.nodes],
        "operators": [node.op.name for node in group.nodes],
        "formula": _formula(group, index, names),
        "bytes_apart": apart,
        "bytes_fused": fused,
        "bytes_saved": apart - fused,
    }


def _is_literal(value: ir.Value) -> bool:
    return splat_of(value) is not None or bool(value.made_by("iota") or value.made_by("size"))


def _element(value: ir.Value, index: Index, names: Mapping[ir.Value, str]) -> str:
    if (number := splat_of(value)) is not None:
        text = f"{number:.7g}" if isinstance(number, float) else str(number)
        return f"({text})" if text.startswith("-") else text
    if value.made_by("iota"):
        return index[0] if index[0].isalnum() else f"({index[0]})"
    if node := value.made_by("size"):
        return f"({node.attrs['size']})"
    return f"{names[value]}[{', '.join(index)}]" if index else names[value]


def _formula(group: Group, index: Index, names: Mapping[ir.Value, str]) -> list[str]:
    uses = Counter(value for node in group.nodes for value in node.inputs)
    made = {node.output for node in group.nodes}
    terms: dict[ir.Value, str] = {}
    lines: list[str] = []
    for node in group.nodes:
        for value in node.inputs:
            if value not in terms and value not in made:
                source, at = element_of(value, index)
                read = _element(source, at, names)
                if not _is_literal(source) and len(read) * uses[value] > _LONGEST_INLINED:
                    terms[value] = f"t{len(lines)}"
                    lines.append(f"{terms[value]} = {read}")
        parts = [terms.get(value) or _element(*element_of(value, index), names) for value in node.inputs]
        symbol = _INFIX.get(node.op.name)
        if symbol == "/" and not node.output.dtype.is_float:
            symbol = None  # It rounds towards zero, which no Python operator does.
        if not symbol:
            parts = [part[1:-1] if part.startswith("(") else part for part in parts]
        attrs = [f"{key}={attr}" for key, attr in node.attrs.items()]
        text = f" {symbol} ".join(parts) if symbol else f"{node.op.name}({', '.join(parts + attrs)})"
        if node.output in group.outputs:
            lines.append(f"{_element(node.output, index, names)} = {text}")
        elif uses[node.output] > 1 or len(text) > _LONGEST_INLINED:
            terms[node.output] = f"t{len(lines)}"
            lines.append(f"{terms[node.output]} = {text}")
        else:
            terms[node.output] = f"({text})" if symbol else text
    return lines
