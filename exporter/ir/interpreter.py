"""Runs a graph with NumPy. This is what the IR means."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .errors import CheckFailure, Inexpressible, IRError
from .graph import Attribute, Graph, Node, Value, build
from .sizes import SymSize, map_sizes, substitute, to_json
from .types import DType, TensorType

Observer = Callable[[Node, list[np.ndarray]], None]


def interpret(
    graph: Graph,
    arguments: Sequence[ArrayLike],
    sizes: Mapping[str, int] | None = None,
    observe: Observer | None = None,
) -> list[np.ndarray]:
    """Run the graph. `sizes` binds symbols that no input's shape gives; `observe` sees each result."""
    arrays = [np.asarray(argument) for argument in arguments]
    known = dict(sizes or {})
    _bind(graph.inputs, arrays, known)
    for value, array in zip(graph.inputs, arrays, strict=True):
        _check(value, array, known)
    with np.errstate(all="ignore"):
        return _run(graph, arrays, known, observe)


def _bind(values: Sequence[Value], arrays: Sequence[np.ndarray], sizes: dict[str, int]) -> None:
    for value, array in zip(values, arrays, strict=True):
        for size, actual in zip(value.shape, array.shape, strict=False):
            if isinstance(size, SymSize) and isinstance(name := to_json(size), str):
                sizes.setdefault(name, actual)


def _check(value: Value, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    if (
        array.shape != tuple(substitute(size, sizes) for size in value.shape)
        or array.dtype != value.dtype.numpy
    ):
        raise IRError(f"the value {value} was given an array of {array.dtype}{list(array.shape)}")


def _run(
    graph: Graph, arguments: Sequence[np.ndarray], sizes: dict[str, int], observe: Observer | None = None
) -> list[np.ndarray]:
    live = dict(zip(graph.inputs, arguments, strict=True))
    last_use: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs))
    for node in graph.nodes:
        results = evaluate(node, [live[value] for value in node.inputs], sizes)
        live.update(zip(node.outputs, results, strict=True))
        if observe:
            observe(node, results)
        for value in node.inputs:
            if last_use[value] is node:
                live.pop(value, None)
    return [live[value] for value in graph.outputs]


def evaluate(node: Node, operands: Sequence[np.ndarray], sizes: dict[str, int]) -> list[np.ndarray]:
    """The results of one node. Symbols that the node defines are added to `sizes`."""
    attrs = node.attrs
    if sizes:
        attrs = {name: map_sizes(attr, lambda size: substitute(size, sizes)) for name, attr in attrs.items()}
    try:
        raw = _compute(node, operands, attrs, sizes)
    except CheckFailure as failure:
        failure.place = failure.place or str(node.origin)
        raise
    results = [
        np.asarray(result).astype(value.dtype.numpy, copy=False)
        for value, result in zip(node.outputs, raw if isinstance(raw, (tuple, list)) else [raw], strict=True)
    ]
    _bind(node.outputs, results, sizes)
    for value, result in zip(node.outputs, results, strict=True):
        _check(value, result, sizes)
    return results


def _compute(
    node: Node, operands: Sequence[np.ndarray], attrs: dict[str, Attribute], sizes: dict[str, int]
) -> ArrayLike | Sequence[ArrayLike]:
    op = node.op
    if node.is_a("cond"):
        return _run(attrs["then" if operands[0] else "otherwise"], operands[1:], dict(sizes))
    if node.is_a("while"):
        state = list(operands)
        while _run(attrs["test"], state, dict(sizes))[0]:
            state[: len(node.outputs)] = _run(attrs["body"], state, dict(sizes))
        return state[: len(node.outputs)]
    if not node.is_a("bitcast"):
        operands = [array.astype(DType.of(array.dtype).accumulator.numpy, copy=False) for array in operands]
    if op.evaluate is not None:
        return op.evaluate(*operands, **attrs)
    if (expand := op.expand) is None:
        raise Inexpressible(f"the interpreter cannot run {op.name} at {node.origin}")
    types = [TensorType(array.shape, DType.of(array.dtype)) for array in operands]
    return _run(build(lambda *values: expand(*values, **attrs), types), operands, {})
