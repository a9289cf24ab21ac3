"""Joins the paths of a model that branches on its sizes, each as one arm of the IR's branch.

An engine may compile every arm for the sizes of a call, so each must be valid for all. An arm therefore has
sizes of its own: the call's if the call takes it, and else those that it was traced with.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from exporter import ir
from exporter.artifact.manifest import Role
from exporter.frontend import torch_private
from exporter.frontend.capture import Captured, Slot
from exporter.ir.sizes import Guard, Term, abbreviated, bounds

from .pairs import packed, unpacked
from .promotion import dtype_of
from .symbols import Symbols
from .unknown_sizes import checking_own_assumptions


class SizePaths:
    """`lowering_of` makes a `Lowering` for one path, with the given symbols."""

    def __init__(self, captured: Captured, lowering_of: Callable[[Captured, Symbols], Any]) -> None:
        self._captured, self._lowering_of = captured, lowering_of
        self.scope = ir.Scope()
        self._sizes = {name: axis.declared_in(self.scope) for name, axis in captured.sizes.axes.items()}
        self._plain = [Symbols(path.sizes, self.scope, self._sizes) for path in captured.paths]
        self._conditions: list[Term] = []
        self._taken: list[ir.Size] = []  # 1 for the path that a call takes, and 0 for the others.
        self.lowerings: list[Any] = []
        for path, symbols in zip(captured.paths, self._plain, strict=True):
            own = [symbols.indicator(guard) for guard in path.sizes.conditions]
            own += [_is_zero(self._sizes[name] - size) for name, size in path.sizes.pinned.items()]
            taken = functools.reduce(ir.smin, [1, *own, *(1 - earlier for earlier in self._taken)])
            self._taken.append(abbreviated(taken, f"takes_path_{len(self._taken)}", 0, 1))
            stated = [symbols.json(guard) for guard in path.sizes.conditions]
            stated += [["eq", name, size] for name, size in path.sizes.pinned.items()]
            self._conditions.append(["and", *stated] if len(stated) > 1 else next(iter(stated), 1))
        self._shapes = {slot.name: self._shape_of(place) for place, slot in enumerate(captured.outputs)}

    def _on_path(self, number: int, guard: Guard) -> Guard:
        return ["or", guard, *self._conditions[:number], ["not", self._conditions[number]]]

    def _shape_of(self, place: int) -> ir.Shape:
        fakes = [path.outputs[place].fake for path in self._captured.paths]
        shapes = [
            tuple(map(symbols.size, fake.shape)) for symbols, fake in zip(self._plain, fakes, strict=True)
        ]
        return (*map(self._common, zip(*shapes, strict=True)), *[2] * fakes[0].is_complex())

    def _common(self, sizes: Sequence[ir.Size]) -> ir.Size:
        """One path's own formula if that holds on the others too, since users read it in the manifest."""
        if len(set(sizes)) == 1:
            return sizes[0]
        nearby = [
            (number, path.sizes.example | {name: max(path.sizes.example[name] + step, 1) for name in moved})
            for number, path in enumerate(self._captured.paths)
            for moved in (self._sizes, *([name] for name in self._sizes))
            for step in (*range(-4, 5), 16, 64, 256)
        ]
        points = [(number, at) for number, at in nearby if ir.sizes.substitute(self._taken[number], at)]
        for size in sorted(sizes, key=lambda each: len(str(each))):
            if all(ir.sizes.substitute(size - sizes[number], at) == 0 for number, at in points):
                for number, own in enumerate(sizes):
                    if own != size:
                        self.scope.guard(self._on_path(number, ["eq", *map(ir.sizes.to_json, (size, own))]))
                return size
        return ir.smax(sum(taken * size for taken, size in zip(self._taken, sizes, strict=True)), 0)

    def input_type(self, slot: Slot) -> ir.TensorType:
        dtype = dtype_of(slot.fake.dtype.to_real())
        if slot.role is Role.COTANGENT:
            return ir.TensorType(self._shapes[str(slot.of)], dtype)
        symbols = self._plain[[path is self._captured for path in self._captured.paths].index(True)]
        shape = [
            size if type(size) is int else symbols.of(torch_private.expression_as_made(size))
            for size in slot.fake.shape
        ]
        return ir.TensorType((*shape, *[2] * slot.fake.is_complex()), dtype)

    def results(self, inputs: Sequence[ir.Value], number: int = 0) -> Sequence[ir.Value]:
        if number == len(self._taken) - 1:
            return self._arm(number, inputs)
        flag = ir.ne(ir.constant(self._taken[number], ir.DType.I64), 0)
        return ir.cond(flag, lambda: self._arm(number, inputs), lambda: self.results(inputs, number + 1))

    def _arm(self, number: int, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        path, taken = self._captured.paths[number], self._taken[number]
        example = path.sizes.example
        own = {
            name: abbreviated(
                example[name] + taken * (size - example[name]), f"{name}_{number}", *bounds(size)
            )
            for name, size in self._sizes.items()
        }
        lowering = self._lowering_of(path, Symbols(path.sizes, self.scope, own))
        self.lowerings.append(lowering)
        given = {slot.identity: value for slot, value in zip(self._captured.inputs, inputs, strict=True)}
        values = {
            slot.node: unpacked(
                _resized(given[slot.identity], lowering.stored_type(slot.fake).shape), slot.fake
            )
            for slot in path.inputs
            if slot.node.graph is path.graph
        }
        traced = len(path.sizes.shape_env.guards)
        with checking_own_assumptions(self.scope):
            results = lowering.results(values)
            lowering.symbols.adopt_assumptions()
        for guard in path.sizes.shape_env.guards[traced:]:  # A decomposition has added these.
            lowering.symbols.adopt(guard.expr)
        self._adopt(number, [guard.expr for guard in path.sizes.shape_env.guards[:traced]])
        if lowering.refusals:
            return [
                ir.Value(ir.TensorType(self._shapes[slot.name], dtype_of(slot.fake.dtype.to_real())))
                for slot in path.outputs
            ]
        return [
            _resized(packed(value), self._shapes[slot.name])
            for value, slot in zip(results, path.outputs, strict=True)
        ]

    def _adopt(self, number: int, guards: list[sympy.Expr]) -> None:
        paths, symbols = self._captured.paths, self._plain[number]
        for guard in guards:
            if guard not in paths[number].sizes.conditions and (stated := symbols.stated(guard)) is not None:
                is_shared = all(
                    any(guard == each.expr for each in path.sizes.shape_env.guards)
                    for path in paths
                    if not path.sizes.pinned
                )
                self.scope.guard(
                    stated if is_shared and not paths[number].sizes.pinned else self._on_path(number, stated)
                )
        self.scope.guard(["or", *self._conditions])


def _is_zero(size: ir.Size) -> ir.Size:
    return 1 - ir.smin(ir.smax(size, -size), 1)


def _resized(x: ir.Value, shape: ir.Shape) -> ir.Value:
    for axis, size in enumerate(shape):
        x = x if x.shape[axis] == size else ir.resize_axis(x, axis, size)
    return x
