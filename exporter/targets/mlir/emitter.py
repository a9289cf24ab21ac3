"""Walks a graph and calls a target's rule for each node."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from iree.compiler import ir as mlir

from exporter import ir
from exporter.ir.sizes import Term, bounds, to_json
from exporter.targets.base import Entry
from exporter.targets.rules import RuleTable

from .builder import ModuleBuilder, Port

# What stands for an IR value while a target emits: an `mlir.Value`, or the target's own wrapper of one.
Emitted: TypeAlias = Any
Shared = TypeVar("Shared")


class GraphEmitter(abc.ABC):
    """Emits one function. A target says how constants are made and, if it has them, how dynamic sizes are.

    A rule is called as `rule(emitter, node, *operands, **attributes)`, and gives a value or a list of values.
    """

    def __init__(self, builder: ModuleBuilder, rules: RuleTable) -> None:
        self.builder = builder
        self.rules = rules
        # Emitted values that later operations can reuse, with one map for each enclosing region.
        self._shared: ChainMap[Hashable, Emitted] = ChainMap()
        self._axes: dict[str, tuple[mlir.Value, int]] = {}

    @abc.abstractmethod
    def constant(self, array: np.ndarray) -> Emitted: ...

    def size_constant(self, number: int) -> mlir.Value:
        raise NotImplementedError

    def axis_size(self, tensor: mlir.Value, axis: int) -> mlir.Value:
        raise NotImplementedError

    def size_operation(self, name: str, left: mlir.Value, right: mlir.Value) -> mlir.Value:
        """add, mul, min, max, floordiv, or div where neither operand is negative."""
        raise NotImplementedError

    def adopt(self, value: ir.Value, result: Emitted) -> Emitted:
        """What stands for the value from now on, given what its rule made."""
        return result

    def argument_attributes(self, entry: Entry) -> dict[str, dict[str, mlir.Attribute]]:
        """By input name."""
        return {}

    def main(self, entry: Entry) -> None:
        graph = entry.graph
        passed = [value for value in graph.inputs if value.name not in entry.embedded]
        attributes = self.argument_attributes(entry)
        used = {*passed, *graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        graph = dataclasses.replace(graph, inputs=[value for value in graph.inputs if value in used])

        def body(arguments: list[mlir.Value]) -> list[mlir.Value]:
            self.bind_sizes(passed, arguments)
            values = dict(zip(passed, arguments, strict=True))
            for value in graph.inputs:
                if value not in values:
                    self.builder.location = self.builder.named(value.name)
                    values[value] = self.constant(entry.embedded[value.name])
            return self.graph(graph, [values[value] for value in graph.inputs])

        self.builder.function(
            "main",
            [self.builder.type_of(value) for value in passed],
            body,
            [Port(value.name, attributes.get(value.name, {})) for value in passed],
            [Port(name) for name in entry.output_names],
        )

    def graph(self, graph: ir.Graph, arguments: Sequence[Emitted]) -> list[Emitted]:
        """Emit the nodes into the current block, and return the graph's results."""
        builder, rules = self.builder, self.rules
        values = dict(zip(graph.inputs, arguments, strict=True))
        origin = None
        for node in graph.nodes:
            if node.origin is not origin:
                origin = node.origin
                builder.location = builder.locate(origin)
            made = rules[node.op.name].emit(
                self, node, *[values[operand] for operand in node.inputs], **node.attrs
            )
            for value, result in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
                values[value] = self.adopt(value, result)
        return [values[value] for value in graph.outputs]

    @contextlib.contextmanager
    def block(self, region: mlir.Region, types: Sequence[mlir.Type] = ()) -> Iterator[list[mlir.Value]]:
        """The block of a region, which may use the values around it."""
        self._shared = self._shared.new_child()
        try:
            with self.builder.block(region, types) as arguments:
                yield arguments
        finally:
            self._shared = self._shared.parents

    def once(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """The value that `make` built for this key earlier, if it is still in reach, or else a new one."""
        for scope in self._shared.maps:
            if key in scope:
                return scope[key]
        made = self._shared[key] = make()
        return made

    def bind_sizes(self, values: Sequence[ir.Value], tensors: Sequence[mlir.Value]) -> None:
        """Read dynamic sizes from these tensors from now on."""
        for value, tensor in zip(values, tensors, strict=True):
            for axis, size in enumerate(value.shape):
                if isinstance(size, ir.SymSize):
                    self._axes.setdefault(repr(to_json(size)), (tensor, axis))

    def bind_symbol(self, name: str, value: mlir.Value) -> None:
        self._shared["size", repr(name)] = value

    def size(self, size: ir.Size) -> mlir.Value:
        """A size as a run-time value. Parts that several sizes have in common are computed once."""
        if isinstance(size, int):
            return self._term(size, None)
        return self.once(size, lambda: self._term(to_json(size), size.scope))

    def _term(self, term: Term, scope: ir.Scope | None) -> mlir.Value:
        return self.once(("size", repr(term)), lambda: self._compute(term, scope))

    def _compute(self, term: Term, scope: ir.Scope | None) -> mlir.Value:
        if isinstance(term, int):
            return self.size_constant(term)
        if axis := self._axes.get(repr(term)):
            return self.axis_size(*axis)
        if isinstance(term, str):
            raise ir.IRError(f"the size {term} cannot be read from any input's shape")
        name, *others, last = term
        left = [name, *others] if len(others) > 1 else others[0]
        if name == "floordiv" and all(bounds(_size_of(side, scope))[0] >= 0 for side in (left, last)):
            name = "div"
        return self.size_operation(name, self._term(left, scope), self._term(last, scope))


_SIZE_OPERATORS: dict[str, Callable[[ir.Size, ir.Size], ir.Size]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": ir.smin,
    "max": ir.smax,
}


def _size_of(term: Term, scope: ir.Scope | None) -> ir.Size:
    if isinstance(term, list):
        return functools.reduce(_SIZE_OPERATORS[term[0]], (_size_of(part, scope) for part in term[1:]))
    return scope[term] if scope and isinstance(term, str) else term
