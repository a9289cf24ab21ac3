"""Decides whether a graph with dynamic sizes is also right when a size is 1, or 0.

A symbolic trace assumes that sizes are 2 or more, and leaves no guard where the model or PyTorch treats a
smaller one differently. So the model is traced again at each such size. The size is admitted when the model
makes the same calls into torch there, and the two graphs give the same results.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from exporter import ir, passes
from exporter._support.progress import announce
from exporter.artifact import sizes as expressions
from exporter.artifact.manifest import Role, SymbolSpec
from exporter.errors import ExportError
from exporter.frontend import lowering
from exporter.frontend.capture import Captured, Slot
from exporter.frontend.tensors import SYMBOLIC, to_array
from exporter.ir.sizes import Guard, Symbol, substitute
from exporter.passes.checks import drop_checks

# With more dynamic sizes than this, they are tried one at a time and all together, not in every combination.
_MOST_COMBINED = 3
_LARGEST_MODEL_BYTES = 4 << 30


def admit_small_sizes(captured: Captured, graph: ir.Graph) -> tuple[list[SymbolSpec], list[Guard]]:
    """The range of each dynamic size, and the guards that hold a call to the combinations that were tried."""
    axes = list(captured.sizes.free_axes())
    small = {axis.name: range(1, graph.scope.symbols[axis.name].low - 1, -1) for axis in axes}
    admitted: list[tuple[Mapping[str, int], list[Guard]]] = []
    notes: dict[str, str] = {}
    corners = list(_corners({name: values for name, values in small.items() if values}))
    for corner in corners:
        if len(corner) == 1 or not notes.keys() & corner.keys():
            announce(f"tracing again with {_spelled(corner)}")
            try:
                admitted.append((corner, _compare(captured, graph, corner)))
            except _Differs as reason:
                if len(corner) == 1:
                    notes.setdefault(next(iter(corner)), f"with {_spelled(corner)}, {reason}")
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
        return symbols, []

    def region(corner: Mapping[str, int], guards: list[Guard]) -> Guard:
        return [
            "and",
            *(["eq", name, corner[name]] if name in corner else ["le", 2, name] for name in open_names),
            *guards,
        ]

    return symbols, [["or", region({}, []), *itertools.starmap(region, admitted)]]


def _highest(declared: int | None, symbol: Symbol) -> int | None:
    """The user's limit, or the lower one that a proved check left in the graph's scope."""
    return min((limit for limit in (declared, symbol.high) if isinstance(limit, int)), default=None)


class _Differs(Exception):
    pass


def _spelled(corner: Mapping[str, int]) -> str:
    return " and ".join(f"{name} = {size}" for name, size in corner.items())


def _corners(small: Mapping[str, range]) -> Iterator[dict[str, int]]:
    counts = range(1, len(small) + 1) if len(small) <= _MOST_COMBINED else (1, len(small))
    for count in counts:
        for names in itertools.combinations(small, count):
            for values in itertools.product(*(small[name] for name in names)):
                yield dict(zip(names, values, strict=True))


def _compare(captured: Captured, graph: ir.Graph, corner: Mapping[str, int]) -> list[Guard]:
    """The guards under which the graph is right at this corner."""
    sizes = {axis.name: axis.example for axis in captured.sizes.free_axes()} | dict(corner)
    for guard in graph.scope.guards:
        if not expressions.holds(guard, sizes):
            raise _Differs(f"the trace's assumption that {expressions.describe(guard)} fails")
    # Axes that tracing found to be tied to these are pinned with them.
    traced = {
        name: axis.symbol
        for name, axis in captured.sizes.axes.items()
        if isinstance(axis.symbol, torch.SymInt)
    }
    tied = {name: captured.sizes.evaluate(symbol, corner) for name, symbol in traced.items()}
    try:
        other = captured.pinned({name: size for name, size in tied.items() if size is not None})
        other_graph = passes.optimize(lowering.lower(other).graph)
    except (ExportError, ir.IRError) as error:
        raise _Differs(str(error).splitlines()[0]) from error
    _compare_calls(captured, other, sizes)
    _compare_results(captured, graph, other, other_graph, sizes)
    fixed = [["eq", axis.name, axis.example] for axis in other.sizes.fixed_axes() if axis.name in sizes]
    extra = [guard for guard in other_graph.scope.guards if guard not in graph.scope.guards]
    if not all(expressions.symbols_in(guard) <= sizes.keys() for guard in extra):
        raise _Differs("tracing finds different constraints between the dynamic sizes")
    return fixed + extra


def _compare_calls(captured: Captured, other: Captured, sizes: Mapping[str, int]) -> None:
    everywhere = {axis.name: axis.example for axis in other.sizes.axes.values()} | dict(sizes)

    def concrete(item: object, source: Captured) -> object:
        if isinstance(item, tuple):
            return tuple(concrete(part, source) for part in item)
        item = source.sizes.evaluate(item, everywhere) if isinstance(item, SYMBOLIC) else item
        return f"{item:.12g}" if isinstance(item, float) else repr(item)

    for ours, theirs in itertools.zip_longest(captured.calls, other.calls, fillvalue=(ir.Origin(), ())):
        if concrete(ours[1], captured) != concrete(theirs[1], other):
            place = theirs[0] if theirs[0].file else ours[0]
            raise _Differs(f"the model takes another path{f' at {place}' if place.file else ''}")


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
        any(tensor.is_meta for tensor in values)
        or sum(tensor.nbytes for tensor in values) > _LARGEST_MODEL_BYTES
    ):
        raise _Differs("the graph could not be tested, as the weights are absent or over 4 GB")
    if [slot.name for slot in captured.outputs] != [slot.name for slot in other.outputs]:
        raise _Differs("the model returns a different set of results")
    arguments = {
        slot.name: _argument(slot, value, sizes)
        for slot, value in zip(captured.inputs, graph.inputs, strict=True)
    }
    try:
        ours, theirs = (  # The example, once cut, need not pass the model's checks.
            ir.interpret(drop_checks(version), [arguments[x.name] for x in version.inputs], sizes)
            for version in (graph, other_graph)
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
