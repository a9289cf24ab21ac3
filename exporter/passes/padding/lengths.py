"""The bound and the run-time length of a size that depends on data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias

from exporter import ir
from exporter.ir import DType, Shape, Size, Value, sizes

# One end of an interval, in terms of the inputs' sizes. None is unbounded.
Bound: TypeAlias = Size | None
# The least and the most that a size can be.
Interval: TypeAlias = tuple[Bound, Bound]


def _both(combine: Callable[[Size, Size], Size], a: Bound, b: Bound) -> Bound:
    return None if a is None or b is None else combine(a, b)


def _either(combine: Callable[[Size, Size], Size], a: Bound, b: Bound) -> Bound:
    return b if a is None else a if b is None else combine(a, b)


def _not_negative(interval: Interval) -> bool:
    return interval[0] is not None and sizes.bounds(interval[0])[0] >= 0


def _product(a: Interval, b: Interval) -> Interval:
    ends = _both(operator.mul, a[0], b[0]), _both(operator.mul, a[1], b[1])
    if _not_negative(a) and _not_negative(b):
        return ends
    for fixed, other in ((a, b), (b, a)):
        if fixed[0] is not None and fixed[0] == fixed[1]:
            low, high = sizes.bounds(fixed[0])
            ends = _both(operator.mul, fixed[0], other[0]), _both(operator.mul, fixed[0], other[1])
            if low >= 0 or high <= 0:
                return ends if low >= 0 else (ends[1], ends[0])
    return None, None


def _quotient(a: Interval, b: Interval) -> Interval:
    if _not_negative(b) and b[0] == b[1]:
        return _both(operator.floordiv, a[0], b[0]), _both(operator.floordiv, a[1], b[0])
    return (0, a[1]) if _not_negative(a) and _not_negative(b) else (None, None)


_ON_INTERVALS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "add": lambda a, b: (_both(operator.add, a[0], b[0]), _both(operator.add, a[1], b[1])),
    "mul": _product,
    "floordiv": _quotient,
    "min": lambda a, b: (_both(ir.smin, a[0], b[0]), _either(ir.smin, a[1], b[1])),
    "max": lambda a, b: (_either(ir.smax, a[0], b[0]), _both(ir.smax, a[1], b[1])),
}
_ON_VALUES: dict[str, Callable[[Value, Value], Value]] = {
    "add": ir.add,
    "mul": ir.mul,
    "floordiv": lambda a, b: ir.floor_divide(a, ir.select(ir.eq(b, 0), 1, b)),
    "min": ir.minimum,
    "max": ir.maximum,
}


class Lengths:
    def __init__(self, scope: ir.Scope) -> None:
        self.scope = scope
        self.unknown = scope.unknown_symbols()
        self.values: dict[str, Value] = {}

    def varies(self, *given: Size) -> bool:
        return any(not self.unknown.isdisjoint(sizes.symbols_of(size)) for size in given)

    def _interval(self, size: Size) -> Interval:
        def leaf(term: int | str) -> Interval:
            if term not in self.unknown:
                return (term if isinstance(term, int) else self.scope[term],) * 2
            high = self.scope.symbols[term].high
            return 0, None if high is None else self._interval(high)[1]

        return sizes.fold(size, leaf, _ON_INTERVALS)

    def bound(self, size: Size) -> Size:
        if not self.varies(size):
            return size
        if (high := self._interval(size)[1]) is None:
            raise ir.Inexpressible(
                "a size depends on the data and has no upper bound; state one with torch._check(n <= bound)"
            )
        return ir.smax(high, 0)

    def padded(self, shape: Iterable[Size]) -> Shape:
        return tuple(map(self.bound, shape))

    def value(self, size: Size) -> Value:
        def leaf(term: int | str) -> Value:
            if term in self.unknown:
                return self.values[term]
            return ir.constant(term if isinstance(term, int) else self.scope[term], DType.I64)

        return sizes.fold(size, leaf, _ON_VALUES)

    def fit(self, x: Value, shape: Iterable[Size]) -> Value:
        """Cut or extend the padding, to that of a tensor of this real shape."""
        gaps = [size - have for size, have in zip(self.padded(shape), x.shape, strict=True)]
        return ir.pad(x, [0] * x.rank, gaps)

    def mask(self, x: Value, shape: Shape, fill: ir.Operand, axes: Iterable[int] | None = None) -> Value:
        """Fill the padding along those axes, or along all."""
        for axis in range(x.rank) if axes is None else axes:
            if self.varies(shape[axis]):
                x = ir.select(ir.positions(x.shape, axis) < self.value(shape[axis]), x, fill)
        return x
