"""Traces the other paths of a model whose Python branches on a dynamic size."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy

from exporter._support.progress import announce
from exporter.errors import ExportError
from exporter.ir import Origin

from .captured import Captured
from .dynamic_sizes import Sizes, corners

# Each path is a whole copy of the program. The sizes that take any further path are refused.
MOST_PATHS = 8
_ATTEMPTS = 3
_NEARBY = 72
# Factors and steps that take a size to others: the least, the neighbours, and far larger ones.
_MOVES = ((0, 2), (1, -1), (1, 1), (1, 3), (2, 0), (1, 10_000))


def other_paths(captured: Captured) -> list[Captured]:
    """Those for a size of 1 come first, since a symbolic trace takes every size to be 2 or more."""
    paths = [captured]
    pending = [(captured, 0)]
    while pending:
        path, decided = pending.pop(0)
        for count, place in enumerate(path.sizes.branches):
            if count >= decided and len(paths) < MOST_PATHS and (other := _flipped(path, place, paths)):
                paths.append(other)
                pending.append((other, count + 1))
    axes = captured.sizes.axes.values() if len(paths) > 1 else captured.sizes.free_axes()
    for corner in corners({axis.name: [1] for axis in axes if axis.low <= 1 and not axis.is_fixed}):
        if len(paths) < MOST_PATHS and (other := _at_corner(captured, corner, paths)):
            paths.insert(0, other)
    are_alike = all(path is captured or _is_only_a_size_of_one(captured, path) for path in paths)
    return [] if are_alike else paths


def try_empty_sizes(captured: Captured) -> None:
    """A size that may be 0 costs extra nodes, so the model must first be seen to run at that size."""
    for axis in captured.sizes.free_axes():
        if axis.asks_for_zero:
            announce(f"tracing again with {axis.name} = 0")
            axis.runs_at_zero = bool(
                _traced(captured, pinned_with(captured, {axis.name: 0}, False), is_path=False)
            )


def path_at(paths: Sequence[Captured], sizes: Mapping[str, int]) -> Captured | None:
    return next((path for path in paths if path.sizes.takes_path(sizes)), None)


def pinned_with(captured: Captured, corner: Mapping[str, int], has_paths: bool) -> Sizes:
    """Axes that tracing found to be tied to those of the corner are pinned with them."""
    symbolic = () if has_paths else (axis for axis in captured.sizes.axes.values() if axis.is_symbolic)
    tied = {axis.name: captured.sizes.evaluate(axis.symbol, corner) for axis in symbolic}
    return Sizes({name: size for name, size in tied.items() if size is not None} | dict(corner))


def first_difference(path: Captured, other: Captured, sizes: Mapping[str, int]) -> Origin | None:
    """Where two traces make different calls into torch, at these sizes or others that `other` stands for."""
    points = [sizes, *_points_around(path, other, sizes)]
    return path.calls.first_difference(
        other.calls,
        lambda each: [_value_at(path, each, point) for point in points],
        lambda each: [_value_at(other, each, point) for point in points],
    )


def _value_at(trace: Captured, number: Any, sizes: Mapping[str, int]) -> Any:
    try:
        return trace.sizes.evaluate(number, sizes)
    except ArithmeticError:  # A power of a large size overflows.
        return None


def _points_around(path: Captured, other: Captured, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """At one point, a size in one trace may equal a constant or another size in the other by chance."""
    axes = [axis for axis in other.sizes.free_axes() if axis.name not in other.sizes.pinned]
    kept = [
        (trace, guard.expr)
        for trace in (path.sizes, other.sizes)
        for guard in trace.shape_env.guards
        if trace.holds(guard.expr, sizes)
    ]
    groups = [[axis] for axis in axes] + [axes] * (len(axes) > 1)
    for group, (factor, step) in itertools.product(groups, _MOVES):
        moved = {axis.name: min(sizes[axis.name] * factor + step, axis.high or sys.maxsize) for axis in group}
        point = {**sizes, **moved}
        is_symbolic = all(moved[axis.name] >= max(axis.low, 2) for axis in group)
        if is_symbolic and all(trace.holds(guard, point) for trace, guard in kept):
            yield point


def _traced(captured: Captured, sizes: Sizes, is_path: bool = True) -> Captured | None:
    """None if the trace fails, or is to be a path and cannot share an entry function with `captured`."""
    try:
        other = captured.at_sizes(sizes)
    except ExportError:
        return None
    return other if not is_path or _signature(other) == _signature(captured) is not None else None


def _signature(captured: Captured) -> object:
    shapes = [size for slot in captured.outputs for size in slot.fake.shape]
    if captured.storage_lines or any(type(size) is not int and size.node.hint is None for size in shapes):
        return None
    return captured.results, [(slot.name, slot.fake.dtype, slot.fake.dim()) for slot in captured.outputs]


def _at_corner(captured: Captured, corner: Mapping[str, int], paths: list[Captured]) -> Captured | None:
    announce(f"tracing again with {spelled(corner)}")
    pinned = pinned_with(captured, corner, len(paths) > 1)
    sizes = captured.sizes.example | dict(pinned.pinned)
    if (other := _traced(captured, pinned)) is None:
        return None
    path = path_at(paths, sizes)
    return other if path is None or first_difference(path, other, sizes) else None


def spelled(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{name} = {size}" for name, size in sizes.items())


def _flipped(path: Captured, place: int, paths: list[Captured]) -> Captured | None:
    for sizes in itertools.islice(_sizes_against(path, place), _ATTEMPTS):
        if path_at(paths, sizes):
            return None
        announce(f"tracing the model's path for {spelled(sizes)}")
        if other := _traced(paths[0], Sizes(examples=sizes)):
            return other
    return None


def _is_only_a_size_of_one(captured: Captured, other: Captured) -> bool:
    """Whether `size > 1`, of one axis, changes no call. That guard is later removed, with no second copy."""
    sizes = other.sizes.example
    failed = [guard for guard in captured.sizes.conditions if not captured.sizes.holds(guard, sizes)]
    asks_for_more = all(
        getattr(guard, "rel_op", "") in ("<", ">") and 1 in guard.args and len(guard.free_symbols) == 1
        for guard in failed
    )
    return asks_for_more and not other.sizes.pinned and not first_difference(captured, other, sizes)


def _sizes_against(path: Captured, place: int) -> Iterator[dict[str, int]]:
    """Sizes that fail this branch's guard and pass the earlier ones. Those that pass the rest come first."""
    dynamic, guards = path.sizes, [guard.expr for guard in path.sizes.shape_env.guards]
    example = dynamic.example
    moved = sorted(dynamic.symbol_names[symbol] for symbol in guards[place].free_symbols)
    groups = [[name] for name in moved] + [moved]
    groups += [[name for name in example if example[name] == example[each]] for each in moved]
    earlier = [guards[at] for at in dynamic.branches if at < place]
    others = [guard for at, guard in enumerate(guards) if at not in dynamic.branches]
    found = []
    for group, size in itertools.product(
        groups, _candidates(guards[place], [example[name] for name in moved])
    ):
        sizes = example | dict.fromkeys(group, size)
        is_against = all(dynamic.axes[name].admits(size) for name in group) and not dynamic.holds(
            guards[place], sizes
        )
        if is_against and sizes not in found and all(dynamic.holds(guard, sizes) for guard in earlier):
            found.append(sizes)
            if all(dynamic.holds(guard, sizes) for guard in others):
                yield sizes
    yield from (sizes for sizes in found if not all(dynamic.holds(guard, sizes) for guard in others))


def _candidates(guard: Any, examples: list[int]) -> list[int]:
    numbers = [abs(int(number)) for number in guard.atoms(sympy.Number)]
    centres = {*examples, *numbers, *(one * other for one in numbers for other in numbers)}
    sizes = {centre + step for centre in centres for step in range(-_NEARBY, _NEARBY + 1)}
    sizes |= {size << shift for size in (1, *examples) for shift in range(1, 17)}
    return sorted((size for size in sizes if size >= 2), key=lambda size: (abs(size - examples[0]), -size))
