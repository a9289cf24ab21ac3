"""Views, which compute nothing, and which element of its source each element of a view is.

An index is one Python expression for each axis.
"""

from __future__ import annotations

import re
from typing import TypeAlias

from exporter import ir
from exporter.artifact.sizes import describe
from exporter.ir import Trait
from exporter.ir.sizes import to_json

Index: TypeAlias = tuple[str, ...]

_LONGEST_INDEX = 400  # Characters. Expressions can double with each reshape.


def storage_of(value: ir.Value) -> ir.Value:
    """The value that holds a view's elements."""
    while value.node is not None and value.node.has(Trait.VIEW):
        value = value.node.inputs[0]
    return value


def element_of(value: ir.Value, index: Index) -> tuple[ir.Value, Index]:
    """Where an element is stored, as far as that can be said in a readable expression."""
    while value.node is not None and value.node.has(Trait.VIEW) and sum(map(len, index)) < _LONGEST_INDEX:
        index, value = _source_index(value.node, index), value.node.inputs[0]
    return value, index


def _source_index(view: ir.Node, index: Index) -> Index:
    source, attrs = view.inputs[0].shape, view.attrs
    if view.is_a("transpose"):
        return tuple(index[attrs["permutation"].index(axis)] for axis in range(len(source)))
    if view.is_a("broadcast"):
        lined_up = index[len(index) - len(source) :]
        return tuple("0" if size == 1 else term for size, term in zip(source, lined_up, strict=True))
    if view.is_a("slice"):
        parts = zip(index, attrs["starts"], attrs["steps"], strict=True)
        return tuple(_sum([_times(term, step), _text(start)]) for term, start, step in parts)
    if view.is_a("reverse"):
        axes = attrs["axes"]
        return tuple(
            f"{_text(source[a] - 1)} - {_atom(term)}" if a in axes else term for a, term in enumerate(index)
        )
    return _reshaped(index, view.output.shape, source)


def _reshaped(index: Index, shape: ir.Shape, source: ir.Shape) -> Index:
    """Runs of axes with equal products are merged and split on their own, to keep expressions short."""
    result = ["0"] * len(source)
    given = [(term, size) for term, size in zip(index, shape, strict=True) if size != 1]
    axes = [axis for axis, size in enumerate(source) if size != 1]
    while given and axes and 0 not in source:
        taken, made = _shortest_match([size for _, size in given], [source[axis] for axis in axes])
        run, given, targets, axes = given[:taken], given[taken:], axes[:made], axes[made:]
        flat = _sum(
            [_times(term, ir.product(size for _, size in run[at + 1 :])) for at, (term, _) in enumerate(run)]
        )
        for at, axis in enumerate(targets):
            stride = ir.product(source[later] for later in targets[at + 1 :])
            part = flat if stride == 1 else f"{_atom(flat)} // {_text(stride)}"
            result[axis] = f"{_atom(part)} % {_text(source[axis])}" if at else part
    return tuple(result)


def _shortest_match(one: list[ir.Size], other: list[ir.Size]) -> tuple[int, int]:
    pairs = ((m, n) for m in range(1, len(one) + 1) for n in range(1, len(other) + 1))
    return next(
        ((m, n) for m, n in pairs if ir.product(one[:m]) == ir.product(other[:n])), (len(one), len(other))
    )


def _text(size: ir.Size) -> str:
    return describe(to_json(size), nested=True)


def _atom(expression: str) -> str:
    return expression if re.fullmatch(r"\w+", expression) else f"({expression})"


def _times(expression: str, factor: ir.Size) -> str:
    return expression if factor == 1 or expression == "0" else f"{_atom(expression)} * {_text(factor)}"


def _sum(terms: list[str]) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"
