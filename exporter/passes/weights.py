"""Does at export time the work that depends only on embedded weights, such as transposing or casting them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from exporter import ir
from exporter.ir import Trait, Value

from .dead_code import remove_dead_code
from .folding import LARGEST_GROWN_CONSTANT, compact
from .limits import Limits
from .rewrite import Replacement, replace
from .stored import STORED, Weight, weight_of

# Of a table that is computed from nothing or from a small weight, such as a mask or rotary angles.
_LARGEST_TABLE = 1 << 18


def _can_hold(value: Value, limits: Limits) -> bool:
    return value.type.is_static and value.dtype in limits.dtypes and limits.allows_rank(value.rank)


def bind_weights(graph: ir.Graph, arrays: Mapping[str, np.ndarray], limits: Limits) -> ir.Graph:
    """Reads these inputs from `stored` nodes. The inputs stay, unused, since they are the signature."""
    result = ir.Graph(graph.scope)
    with ir.building(result):
        arguments = []
        for value in graph.inputs:
            argument, array = result.add_input(value.type, value.name), arrays.get(value.name)
            fits = array is not None and (array.shape, array.dtype) == (value.shape, value.dtype.numpy)
            is_bound = fits and _can_hold(value, limits)
            arguments.append(STORED(weight=Weight(value.name, arrays[value.name])) if is_bound else argument)
    new = dict(zip(graph.inputs, arguments, strict=True))
    for old in graph.nodes:
        node = ir.Node(old.op, tuple(new[value] for value in old.inputs), old.attrs, old.origin)
        node.outputs = tuple(Value(value.type, node) for value in old.outputs)
        new.update(zip(old.outputs, node.outputs, strict=True))
        result.nodes.append(node)
    result.outputs = [new[value] for value in graph.outputs]
    return result


def fold_weights(graph: ir.Graph, limits: Limits) -> ir.Graph:
    """A weight that is also needed as it is, as a tied embedding is, is never stored a second time."""
    users: defaultdict[Value, list[ir.Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    for value in graph.outputs:
        users[value].append(None)
    # Each known value, with the name and the size of the largest weight that it comes from.
    sources: dict[Value, tuple[int, str]] = {}
    folded: list[ir.Node] = []
    for node in graph.nodes:
        if node.op is STORED or node.is_a("constant"):
            weight = weight_of(node.output)
            sources[node.output] = (weight.array.size, weight.name) if weight else (0, "constant")
        elif all(value in sources for value in node.inputs) and _can_fold(node):
            large = [value for value in node.inputs if _is_large_weight(value, sources)]
            if node.is_a("broadcast") or _is_worth_storing(node, large, users, limits):
                source = max((sources[value] for value in node.inputs), default=(0, "constant"))
                sources.update(dict.fromkeys(node.outputs, source))
                folded.append(node)
    replacements = _evaluate(folded, sources)
    return remove_dead_code(replace(graph, replacements)) if replacements else graph


def _can_fold(node: ir.Node) -> bool:
    has_effects = node.has(Trait.HAS_EFFECTS) or node.has(Trait.CHECKS) or node.is_a("custom_call")
    widens = node.is_a("dequantize", "unpack")  # Quantised weights stay in their few bits.
    return not (has_effects or widens or node.regions or node.symbolic_sizes())


def _unrepeated(value: Value) -> Value:
    node = value.made_by("broadcast")
    return node.inputs[0] if node else value


def _is_large_weight(value: Value, sources: Mapping[Value, tuple[int, str]]) -> bool:
    held = _unrepeated(value)
    is_vector = sum(size != 1 for size in held.shape) < 2
    return not is_vector and min(int(held.numel), sources[value][0]) > LARGEST_GROWN_CONSTANT


def _is_worth_storing(
    node: ir.Node, large: list[Value], users: Mapping[Value, list[ir.Node | None]], limits: Limits
) -> bool:
    if not all(_can_hold(value, limits) for value in node.outputs):
        return False
    size = sum(int(value.numel) for value in node.outputs)
    if not large:
        return size <= max(_LARGEST_TABLE, *(int(_unrepeated(value).numel) for value in node.inputs), 0)
    held = [_unrepeated(value) for value in large]
    total = sum(int(value.numel) for value in held)
    return size <= total if all(len(users[value]) == 1 for value in held) else size <= total // 2


def _evaluate(nodes: list[ir.Node], sources: Mapping[Value, tuple[int, str]]) -> dict[ir.Node, Replacement]:
    arrays: dict[Value, np.ndarray] = {}
    replacements: dict[ir.Node, Replacement] = {}

    def array_of(value: Value) -> np.ndarray | None:
        if weight := weight_of(value):
            return weight.array
        return node.attrs["value"] if (node := value.made_by("constant")) else arrays.get(value)

    for node in nodes:
        operands = [array for value in node.inputs if (array := array_of(value)) is not None]
        if len(operands) < len(node.inputs) or (results := _results(node, operands)) is None:
            continue
        arrays.update(zip(node.outputs, results, strict=True))
        if not node.is_a("broadcast"):
            name = sources[node.outputs[0]][1]
            replacements[node] = (lambda name=name, results=results: [_held(name, r) for r in results]), ()
    return replacements


def _results(node: ir.Node, operands: list[np.ndarray]) -> list[np.ndarray] | None:
    if node.has(Trait.VIEW) and node.op.evaluate:  # A view of the model's own memory, whatever the dtype.
        return [np.asarray(node.op.evaluate(*operands, **node.attrs))]
    try:
        with np.errstate(all="ignore"):
            return ir.evaluate(node, operands, {})
    except (IndexError, ir.CheckFailure, ir.Inexpressible):
        return None


def _held(source: str, array: np.ndarray) -> Value:
    if source == "constant" or array.size <= 1:
        return compact(np.asarray(array, order="C"))
    return STORED(weight=Weight(f"{source.removesuffix('.folded')}.folded", array))
