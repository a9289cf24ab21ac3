"""Branches, loops and opaque calls. The interpreter runs the regions itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import Inexpressible
from ..graph import Graph, Op, Value, as_values, build, building, cursor
from ..interpreter import interpret
from ..sizes import Size, SymSize, bounds, example, smax, substitute, symbols_of
from ..traits import Trait
from ..types import DType, TensorType
from .checks import require, same_type
from .counts import resize_axis, size_from
from .elementwise import select
from .shape import constant

_FLAG = TensorType((), DType.BOOL)
_MOST_UNROLLED_NODES = 100_000


def _match(types: Sequence[TensorType], values: Sequence[Value]) -> None:
    require(len(types) == len(values), "a region has the wrong number of inputs or results")
    for expected, value in zip(types, values, strict=True):
        same_type(expected, value.type)


def _cond_type(
    flag: TensorType, *operands: TensorType, then: Graph, otherwise: Graph
) -> tuple[TensorType, ...]:
    same_type(_FLAG, flag)
    results = tuple(value.type for value in then.outputs)
    _match(operands, then.inputs)
    _match(operands, otherwise.inputs)
    _match(results, otherwise.outputs)
    return results


def _while_type(*operands: TensorType, test: Graph, body: Graph) -> tuple[TensorType, ...]:
    carried = operands[: len(body.outputs)]
    _match(operands, test.inputs)
    _match(operands, body.inputs)
    _match([_FLAG], test.outputs)
    _match(carried, body.outputs)
    return carried


def inline(region: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Add a copy of the region's nodes, and give its results."""
    new = dict(zip(region.inputs, arguments, strict=True))
    for node in region.nodes:
        results = node.op(*(new[value] for value in node.inputs), **node.attrs)
        new.update(zip(node.outputs, as_values(results), strict=True))
    return [new[value] for value in region.outputs]


def _expand_cond(flag: Value, *operands: Value, then: Graph, otherwise: Graph) -> list[Value]:
    return [
        select(flag, *pair) for pair in zip(inline(then, operands), inline(otherwise, operands), strict=True)
    ]


def _part(region: Graph, results: Sequence[Value]) -> Graph:
    """The subgraph that computes the given results. Its inputs keep the region's order."""
    needed, nodes = set(results), []
    for node in reversed(region.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return Graph(
        region.scope, [value for value in region.inputs if value in needed], nodes[::-1], list(results)
    )


def _known(value: Value) -> np.ndarray:
    if value.node is None or value.node.regions:
        raise Inexpressible("the loop cannot be unrolled: its number of steps depends on the data")
    whole = Graph(nodes=[value.node], inputs=list(value.node.inputs), outputs=[value])
    return _run_fixed(whole, [_known(operand) for operand in whole.inputs])[0]


def _run_fixed(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    for node in graph.nodes:
        if isinstance(node.attrs.get("size"), SymSize) or not all(
            value.type.is_static for value in node.outputs
        ):
            raise Inexpressible("the loop cannot be unrolled: its number of steps depends on a dynamic size")
    return interpret(graph, arguments)


def count_steps(
    operands: Sequence[Value], test: Graph, body: Graph, most_nodes: int = _MOST_UNROLLED_NODES
) -> int:
    """Runs the part of the loop that decides when it ends, which must start from constants."""
    test_part = _part(test, test.outputs)
    tested = [test.inputs.index(value) for value in test_part.inputs]
    deciding, before = set(tested), None
    while deciding != before:
        before, changing = deciding, [place for place in deciding if place < len(body.outputs)]
        body_part = _part(body, [body.outputs[place] for place in changing])
        read = [body.inputs.index(value) for value in body_part.inputs]
        deciding = deciding | set(read)
    state = {place: _known(operands[place]) for place in deciding}
    steps, most = 0, most_nodes // max(len(body.nodes), 1)
    while _run_fixed(test_part, [state[place] for place in tested])[0]:
        state.update(zip(changing, _run_fixed(body_part, [state[place] for place in read]), strict=True))
        if (steps := steps + 1) > most:
            raise Inexpressible(f"the loop has more than {most} steps, which is too long to unroll")
    return steps


def _unroll(*operands: Value, test: Graph, body: Graph) -> list[Value]:
    carried, fixed = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    for _ in range(count_steps(operands, test, body)):
        carried = inline(body, [*carried, *fixed])
    return carried


COND = Op(
    "cond",
    _cond_type,
    expand=_expand_cond,
    signature="flag, *operands, then, otherwise",
    doc="Runs the region that the bool scalar chooses. Both regions take every operand after the flag. "
    "The expansion computes both, and selects.",
)
WHILE = Op(
    "while",
    _while_type,
    expand=_unroll,
    signature="*operands, test, body",
    doc="Runs `body` while `test` gives true. Both regions take every operand. The body gives new "
    "values for the leading operands; the others never change.",
)
CUSTOM_CALL = Op(
    "custom_call",
    lambda *operands, name, results, config: tuple(results),
    signature="*operands, name, results, config",
    traits={Trait.HAS_EFFECTS},
    doc="An operation that only the runtime knows. `results` holds the result types, and `config` holds"
    " (name, value) pairs of plain data.",
)


def _close(*regions: Graph) -> list[Value]:
    """Turn each outer value that the regions use into one more input of them all. Gives those values."""
    outer: dict[Value, None] = {}
    for region in regions:
        own = {*region.inputs, *(value for node in region.nodes for value in node.outputs)}
        used = (*(value for node in region.nodes for value in node.inputs), *region.outputs)
        outer.update(dict.fromkeys(value for value in used if value not in own))
    for region in regions:
        inner = {value: region.add_input(value.type) for value in outer}
        for node in region.nodes:
            node.inputs = tuple(inner.get(value, value) for value in node.inputs)
        region.outputs = [inner.get(value, value) for value in region.outputs]
    return list(outer)


def cond(
    flag: Value,
    then: Callable[..., Value | Sequence[Value]],
    otherwise: Callable[..., Value | Sequence[Value]],
    operands: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """The functions take the operands, and may also use outer values."""
    types = [value.type for value in operands]
    first, second = build(then, types), build(otherwise, types)
    return COND(flag, *operands, *_close(first, second), then=first, otherwise=second)


def cond_of_any_sizes(
    flag: Value,
    then: Callable[..., Sequence[Value]],
    otherwise: Callable[..., Sequence[Value]],
    operands: Sequence[Value] = (),
) -> list[Value]:
    """`cond`, where a result's size may differ between the arms. Each pads to the most that either gives."""
    scope, types = cursor().graph.scope, [value.type for value in operands]
    outer = set(scope.symbols)
    arms = build(then, types), build(otherwise, types)

    def most(size: Size) -> Size:
        while inner := symbols_of(size) - outer:
            highs = {name: scope.symbols[name].high for name in inner}
            if None in highs.values() or bounds(substitute(size, dict.fromkeys(inner, 0)) - size)[1] > 0:
                raise Inexpressible("a branch gives a result whose size depends on data, and has no bound")
            size = substitute(size, highs)  # type: ignore[arg-type]
        return size

    uneven = {
        (place, axis): smax(most(one), most(other))
        for place, values in enumerate(zip(*(arm.outputs for arm in arms), strict=True))
        for axis, (one, other) in enumerate(zip(*(value.shape for value in values), strict=True))
        if one != other and (example(one - other) != 0 or symbols_of(one - other) - outer)
    }
    for arm in arms:
        with building(arm):
            arm.outputs = [
                *arm.outputs,
                *(constant(arm.outputs[place].shape[axis], DType.I64) for place, axis in uneven),
            ]
            for (place, axis), size in uneven.items():
                arm.outputs[place] = resize_axis(arm.outputs[place], axis, size)
    results = list(COND(flag, *operands, *_close(*arms), then=arms[0], otherwise=arms[1]))
    counts = results[len(results) - len(uneven) :]
    for ((place, axis), size), count in zip(uneven.items(), counts, strict=True):
        results[place] = resize_axis(results[place], axis, size_from(count, size))
    return results[: len(results) - len(uneven)]


def while_loop(
    test: Callable[..., Value],
    body: Callable[..., Value | Sequence[Value]],
    carried: Sequence[Value],
    fixed: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """Both functions take `*carried, *fixed`, and may also use outer values."""
    types = [value.type for value in (*carried, *fixed)]
    first, second = build(test, types), build(body, types)
    return WHILE(*carried, *fixed, *_close(first, second), test=first, body=second)


def for_loop(
    count: Size,
    body: Callable[..., Value | Sequence[Value]],
    carried: Sequence[Value],
    fixed: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """Run `body(index, *carried, *fixed)` for each int64 index below `count`."""
    if count == 0:
        return tuple(carried)
    return while_loop(
        lambda index, *_: index < count,
        lambda index, *rest: [index + 1, *as_values(body(index, *rest))],
        [constant(0, DType.I64), *carried],
        fixed,
    )[1:]


def custom_call(
    name: str, operands: Sequence[Value], results: Sequence[TensorType], config: dict[str, object]
) -> tuple[Value, ...]:
    return CUSTOM_CALL(*operands, name=name, results=tuple(results), config=tuple(config.items()))
