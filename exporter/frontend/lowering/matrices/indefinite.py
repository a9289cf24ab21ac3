"""Bunch and Kaufman's L D L^T of a symmetric matrix, stored and pivoted as by LAPACK's sytrf.

D has blocks of size 1 and 2. Both pivots of a larger block are negative. Step k does the block that starts
at k, and nothing for a matrix whose block started at k - 1.
"""

from __future__ import annotations

import math

from exporter import ir
from exporter.ir import DType, Value

from .elimination import exchange, first_failure
from .parts import column, diagonal, grid, row, with_batch

_GROWTH = (1 + math.sqrt(17)) / 8


def _entry(vector: Value, index: Value) -> Value:
    """Of a column, at a place that may differ from matrix to matrix."""
    return ir.gather(vector, ir.broadcast(index, (*vector.shape[:-2], 1, 1)), -2)


def _choose_pivot(rest: Value, k: Value) -> tuple[Value, Value]:
    """The row to bring in, and whether the block has size 2."""
    rows, _ = grid(rest)
    sizes = ir.abs_(column(rest, k))
    below = ir.select(rows > k, sizes, 0)
    best = ir.argmax(below, -2)[..., None]
    own, largest = row(sizes, k), _entry(below, best)
    rival = ir.abs_(ir.gather(rest, ir.broadcast(best, sizes.shape), -1))
    across = ir.reduce_max(ir.select((rows >= k) & ir.ne(rows, best), rival, 0), -2, keepdims=True)
    stays = (own >= _GROWTH * largest) | (own >= _GROWTH * largest * (largest / across))
    return ir.select(stays, k, best), ~stays & (_entry(rival, best) < _GROWTH * across)


def _solve_block(a: Value, b: Value, c: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """With the matrix [[a, b], [b, c]], scaled by b, which is its largest element."""
    a, c, x, y = a / b, c / b, x / b, y / b
    return (c * x - y) / (a * c - 1), (a * y - x) / (a * c - 1)


def factor(a: Value) -> tuple[Value, Value, Value]:
    """The factors in the lower triangle, the pivots and the status. Only the lower triangle is read."""
    (rows, columns), size = grid(a), a.shape[-1]

    def step(k: Value, rest: Value, factors: Value, pivots: Value) -> list[Value]:
        after, idle = ir.minimum(k + 1, size - 1), ir.ne(row(pivots, k), 0)
        other, double = _choose_pivot(rest, k)
        place = ir.select(double, after, k)
        swapped = exchange(ir.swap_axes(exchange(rest, place, other)), place, other)
        x, y = column(swapped, k), column(swapped, after)
        own = row(x, k)
        first, second = _solve_block(own, row(x, after), row(y, after), x, y)
        first = ir.select(rows > place, ir.select(double, first, x / ir.select(ir.eq(own, 0), 1, own)), x)
        second = ir.select(rows > place, second, y)
        reduced = swapped - first * ir.swap_axes(x) - ir.select(double, second * ir.swap_axes(y), 0)
        stored = ir.select(ir.eq(columns, k), first, ir.select(ir.eq(columns, place), second, factors))
        marked = ir.select((rows >= k) & (rows <= place), ir.select(double, -other - 1, other + 1), pivots)
        return [ir.select(idle, *pair) for pair in ((rest, reduced), (factors, stored), (pivots, marked))]

    whole = ir.select(rows >= columns, a, ir.swap_axes(a))
    start = [whole, ir.full_like(a, 0), ir.full((*a.shape[:-1], 1), 0, DType.I64)]
    _, factors, pivots = ir.for_loop(size, step, start)
    singular = ir.eq(diagonal(factors), 0) & (pivots[..., 0] > 0)
    return ir.select(rows >= columns, factors, 0), pivots[..., 0], first_failure(singular)


def solve(factors: Value, pivots: Value, b: Value) -> Value:
    (rows, columns), size = grid(factors), factors.shape[-1]
    pivots = ir.convert(pivots, DType.I64)[..., None]
    paired = pivots < 0
    closes = paired & ir.eq(ir.cumsum(ir.convert(paired, DType.I64), -2) & 1, 0)
    opens = paired & ~closes
    # A larger block's exchange concerns its second row, and is made at its first step.
    places = ir.select(opens, rows + 1, ir.broadcast(rows, pivots.shape))
    others = ir.select(closes, rows, ir.abs_(pivots) - 1)
    lower = ir.select(rows > ir.swap_axes(places), factors, 0)

    def down(k: Value, x: Value) -> Value:
        x = exchange(x, row(places, k), row(others, k))
        return x - column(lower, k) * row(x, k)

    def up(done: Value, x: Value) -> Value:
        k = (size - 1) - done
        x = ir.select(ir.eq(rows, k), x - ir.swap_axes(column(lower, k)) @ x, x)
        return exchange(x, row(places, k), row(others, k))

    (x,) = ir.for_loop(size, down, [with_batch(b, factors)])
    partners = ir.select(closes, rows - 1, places)
    own = diagonal(factors)[..., None]
    linked = ir.select(rows > columns, factors, ir.swap_axes(factors))
    shared, theirs = ir.gather(linked, partners, -1), ir.gather(own, partners, -2)
    both = _solve_block(own, shared, theirs, x, ir.gather(x, ir.broadcast(partners, x.shape), -2))[0]
    return ir.for_loop(size, up, [ir.select(paired, both, x / own)])[0]
