"""Decides whether a graph with dynamic sizes is also right when a size is 1, or 0.

A symbolic trace assumes that sizes are 2 or more, and leaves no guard where the model or PyTorch treats a
smaller one differently. So the model is traced again at each such size. The size is admitted when the model
makes the same calls into torch there, and the two graphs give the same results. The same test
removes the guards against an inner size of 1.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exporter import ir, passes
from exporter._support.progress import announce
from exporter.artifact import sizes as expressions
from exporter.artifact.manifest import Role, SymbolSpec
from exporter.artifact.size_rules import evaluate_over
from exporter.errors import ExportError
from exporter.frontend import lowering, torch_private
from exporter.frontend.capture import Captured, Slot
from exporter.frontend.capture.dynamic_sizes import Axis, corners
from exporter.frontend.capture.size_paths import first_difference, path_at, pinned_with, spelled
from exporter.frontend.lowering.symbols import Symbols
from exporter.frontend.tensors import to_array
from exporter.ir.sizes import Guard, Symbol, substitute
from exporter.passes.checks import drop_checks

_LARGEST_MODEL_BYTES = 4 << 30
_MOST_INNER_POINTS = 6


class SizeRanges(NamedTuple):
    symbols: list[SymbolSpec]
    # These hold a call to the combinations of small sizes that were tried.
    guards: list[Guard]
    # The graph's guards against an inner size of 1 that have proved needless.
    needless: list[Guard]


def admit_small_sizes(captured: Captured, graph: ir.Graph) -> SizeRanges:
    axes = [
        captured.sizes.axes[name]
        for name, symbol in graph.scope.symbols.items()
        if symbol.example is not None
    ]
    small = {axis.name: range(1, graph.scope.symbols[axis.name].low - 1, -1) for axis in axes}
    trial = _Trial(captured, graph)
    admitted: list[tuple[Mapping[str, int], list[Guard]]] = []
    notes: dict[str, str] = {}
    for corner in corners({name: values for name, values in small.items() if values}):
        if len(corner) == 1 or not notes.keys() & corner.keys():
            try:
                guards = trial.compare(corner)
                admitted += [(corner, each) for each in (guards, *trial.on_other_paths(corner, guards))]
            except _Differs as reason:
                if len(corner) == 1:
                    notes.setdefault(next(iter(corner)), f"with {spelled(corner)}, {reason}")
    trial.try_inner_sizes_of_one(axes)
    lowest = {
        axis.name: min(
            [max(axis.low, 2), *(pinned[axis.name] for pinned, _ in admitted if axis.name in pinned)]
        )
        for axis in axes
    }
    symbols = [
        SymbolSpec(
            axis.name,
            lowest[axis.name],
            _highest(axis.high, graph.scope.symbols[axis.name]),
            note=notes.get(axis.name),
        )
        for axis in axes
    ]
    open_names = [name for name, low in lowest.items() if low < 2]
    combinations = np.prod([3 - lowest[name] for name in open_names]) - 1
    if len(admitted) == combinations and not any(guards for _, guards in admitted):
        return SizeRanges(symbols, [], trial.needless)

    def region(corner: Mapping[str, int], guards: list[Guard]) -> Guard:
        return [
            "and",
            *(["eq", name, corner[name]] if name in corner else ["le", 2, name] for name in open_names),
            *guards,
        ]

    return SizeRanges(symbols, [["or", region({}, []), *itertools.starmap(region, admitted)]], trial.needless)


def _highest(declared: int | None, symbol: Symbol) -> int | None:
    """The user's limit, or the lower one that a proved check left in the graph's scope."""
    return min((limit for limit in (declared, symbol.high) if isinstance(limit, int)), default=None)


class _Differs(Exception):
    pass


def _rules_out_one(guard: Guard) -> bool:
    """Whether the guard only says that a size is not 1, as PyTorch assumes for strides and broadcasts."""
    match guard:
        case ["ne", _, 1] | ["ne", 1, _] | ["not", ["eq", _, 1]] | ["lt", 1, _] | ["le", 2, _]:
            return True
        case ["lt", int(stride), ["mul", factor, *_]] | ["ne", ["mul", factor, *_], int(stride)]:
            return bool(stride == factor)
        case ["or", first, *_]:  # A guard of one path.
            return _rules_out_one(first)
    return False


class _Trial:
    """Compares the graph with traces at fixed sizes."""

    def __init__(self, captured: Captured, graph: ir.Graph) -> None:
        self._captured, self._graph = captured, graph
        self._example = {
            name: symbol.example for name, symbol in graph.scope.symbols.items() if symbol.example
        }
        self._soft = [guard for guard in graph.scope.guards if _rules_out_one(guard)]
        self._hard = [guard for guard in graph.scope.guards if guard not in self._soft]
        self.needless: list[Guard] = []

    def try_inner_sizes_of_one(self, axes: Sequence[Axis]) -> None:
        for _ in range(_MOST_INNER_POINTS):
            left = [guard for guard in self._soft if guard not in (*self.needless, *self._hard)]
            points = [(point, guard) for guard in left if (point := self._point_against(guard, axes))]
            if not points:
                return
            point, guard = max(points, key=lambda pair: sum(pair[0].values()))
            try:
                self.compare(point)
            except _Differs:
                self._hard.append(guard)

    def _point_against(self, guard: Guard, axes: Sequence[Axis]) -> dict[str, int] | None:
        """The largest sizes that fail the guard, and pass those that are no matter of a size of 1."""
        moved = [axis for axis in axes if axis.name in expressions.symbols_in(guard)]
        values = np.arange(max(2, *(axis.low for axis in moved)), max(axis.example for axis in moved))
        for group in (*([axis] for axis in moved), moved):
            sizes = self._example | {axis.name: values for axis in group}
            is_found = np.logical_not(evaluate_over(guard, sizes))
            for other in self._hard:
                is_found = is_found & evaluate_over(other, sizes).astype(bool)
            if len(found := values[np.broadcast_to(is_found, values.shape)]):
                return {axis.name: int(found[-1]) for axis in group}
        return None

    def on_other_paths(self, corner: Mapping[str, int], guards: list[Guard]) -> list[list[Guard]]:
        """The guards at the corner for each path that `guards`, which follow the example's, leave out."""
        found = [guards]
        for examples in (path.sizes.examples for path in self._captured.paths):
            sizes = self._example | dict(examples) | dict(corner)
            if not any(all(expressions.holds(guard, sizes) for guard in known) for known in found):
                with contextlib.suppress(_Differs):
                    found.append(self.compare(corner, examples))
        return found[1:]

    def compare(self, corner: Mapping[str, int], examples: Mapping[str, int] | None = None) -> list[Guard]:
        """The guards under which the graph is right at this corner, with the other sizes as in `examples`."""
        captured, graph = self._captured, self._graph
        sizes = self._example | dict(examples or {}) | dict(corner)
        for guard in self._hard:
            if not expressions.holds(guard, sizes):
                raise _Differs(f"the trace's assumption that {expressions.describe(guard)} fails")
        announce(f"tracing again with {spelled(corner)}")
        try:
            pinned = pinned_with(captured, corner, bool(captured.paths))
            other = captured.at_sizes(dataclasses.replace(pinned, examples=examples or {}))
            other_graph = passes.optimize(lowering.lower(other).graph)
        except (ExportError, ir.IRError) as error:
            raise _Differs(str(error).splitlines()[0]) from error
        everywhere = other.sizes.example | sizes
        if place := first_difference(path_at(captured.paths, everywhere) or captured, other, everywhere):
            raise _Differs(f"the model takes another path{f' at {place}' if place.file else ''}")
        _compare_results(captured, graph, other, other_graph, sizes)
        fixed = [["eq", axis.name, axis.example] for axis in other.sizes.fixed_axes() if axis.name in sizes]
        symbols = Symbols(other.sizes)
        extra = [guard for guard in map(symbols.stated, other.sizes.conditions) if guard is not None]
        if not all(expressions.symbols_in(guard) <= sizes.keys() for guard in extra):
            raise _Differs("tracing finds different constraints between the dynamic sizes")
        self.needless += [guard for guard in self._soft if not expressions.holds(guard, sizes)]
        return fixed + [guard for guard in extra if guard not in graph.scope.guards]


def _argument(slot: Slot, value: ir.Value, sizes: Mapping[str, int]) -> np.ndarray:
    """The example, cut or repeated to the size wanted."""
    shape = [fixed if isinstance(fixed := substitute(size, sizes), int) else 0 for size in value.shape]
    if slot.value is None or not slot.value.numel():
        scale = value.dtype.is_float
        return (np.random.default_rng(0).standard_normal(shape) * scale).astype(value.dtype.numpy)
    array = to_array(slot.value)
    for axis, size in enumerate(shape):
        array = array if array.shape[axis] == size else array.take(range(size), axis, mode="wrap")
    return array


def _compare_results(
    captured: Captured, graph: ir.Graph, other: Captured, other_graph: ir.Graph, sizes: Mapping[str, int]
) -> None:
    values = [slot.value for slot in captured.inputs if slot.value is not None]
    if (
        any(map(torch_private.lacks_data, values))
        or sum(tensor.nbytes for tensor in values) > _LARGEST_MODEL_BYTES
    ):
        raise _Differs("the graph could not be tested, as the weights are absent or over 4 GB")
    if [slot.name for slot in captured.outputs] != [slot.name for slot in other.outputs]:
        raise _Differs("the model returns a different set of results")
    arguments = {
        slot.identity: _argument(slot, value, sizes)
        for slot, value in zip(captured.inputs, graph.inputs, strict=True)
    }
    try:
        ours, theirs = (  # The example, once cut, need not pass the model's checks.
            ir.interpret(drop_checks(version), [arguments[slot.identity] for slot in source.inputs], sizes)
            for source, version in ((captured, graph), (other, other_graph))
        )
    except (ir.IRError, ir.Inexpressible, LookupError, ValueError, ArithmeticError) as error:
        raise _Differs(f"the graph does not run ({error})") from error
    # A gradient that is zero in theory is all rounding noise, at the scale of the other results.
    overall = max(map(_magnitude, theirs), default=0.0)
    for slot, actual, expected in zip(captured.outputs, ours, theirs, strict=True):
        dtype = ir.DType.of(expected.dtype)
        epsilon = float(dtype.finfo.eps) if dtype.is_float else 0.0
        limit = epsilon**0.5 * _magnitude(expected) + 8 * epsilon * overall * (slot.role == Role.GRADIENT)
        wide = dtype.accumulator.numpy
        if actual.shape != expected.shape or not (
            np.array_equal(actual, expected)
            or np.allclose(actual.astype(wide), expected.astype(wide), 0, limit, equal_nan=True)
        ):
            raise _Differs(f"PyTorch gives a different value for {slot.name} than the dynamic graph does")


def _magnitude(array: np.ndarray) -> float:
    if not ir.DType.of(array.dtype).is_float:
        return 0.0
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))
