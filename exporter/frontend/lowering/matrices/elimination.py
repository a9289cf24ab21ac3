"""Cholesky, LU and substitution. A status is LAPACK's: 0, or the first step that failed, counted from 1."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType, Size, Value

from .parts import column, diagonal, grid, row, with_batch


def first_failure(failed: Value) -> Value:
    """The status for flags along the last axis."""
    count = failed.shape[-1]
    first = ir.reduce_min(ir.select(failed, ir.iota(count) + 1, count + 1), -1)
    return ir.convert(ir.select(first > count, 0, first), DType.I32)


def cholesky(a: Value) -> tuple[Value, Value]:
    """The lower factor and the status. Only the lower triangle is read."""
    rows, columns = grid(a)

    def step(k: Value, factor: Value) -> Value:
        rest = column(a, k) - factor @ ir.swap_axes(row(factor, k))
        root = ir.sqrt(row(rest, k))
        new = ir.select(rows > k, rest / root, ir.select(ir.eq(rows, k), root, 0))
        return ir.select(ir.eq(columns, k), new, factor)

    (factor,) = ir.for_loop(a.shape[-1], step, [ir.full_like(a, 0)])
    return factor, first_failure(~(diagonal(factor) > 0))


def substitute(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solves a x = b. Only one triangle of `a` is read, and with `unit` not its diagonal."""
    b, size = with_batch(b, a), a.shape[-1]
    rows, columns = grid(a)
    strict = ir.select(rows < columns if upper else rows > columns, a, 0)

    def step(count: Value, x: Value) -> Value:
        k = (size - 1) - count if upper else count
        new = row(b, k) - row(strict, k) @ x
        return ir.select(ir.eq(rows, k), new if unit else new / column(row(a, k), k), x)

    return ir.for_loop(size, step, [ir.full_like(b, 0)])[0]


def exchange(a: Value, one: Value, other: Value) -> Value:
    """Swaps two rows. A row index that differs from matrix to matrix has shape [..., 1, 1]."""
    rows, _ = grid(a)
    first, second = (
        ir.gather(a, ir.broadcast(at, (*a.shape[:-2], 1, a.shape[-1])), -2) if at.rank else row(a, at)
        for at in (one, other)
    )
    return ir.select(ir.eq(rows, one), second, ir.select(ir.eq(rows, other), first, a))


def lu(a: Value) -> tuple[Value, Value, Value]:
    """Both factors in one matrix, the pivots counted from 1, and the status."""
    rows, columns = grid(a)
    count = ir.smin(*a.shape[-2:])

    def step(k: Value, a: Value, pivots: Value) -> list[Value]:
        best = ir.argmax(ir.select(rows >= k, ir.abs_(column(a, k)), -1), -2)
        a = exchange(a, k, best[..., None])
        below = column(a, k)
        pivot = row(below, k)
        ratios = below / ir.select(ir.eq(pivot, 0), 1, pivot)
        a = ir.select((rows > k) & (columns >= k), ir.select(columns > k, a - ratios * row(a, k), ratios), a)
        return [a, ir.select(ir.eq(ir.iota(count), k), ir.convert(best + 1, DType.I32), pivots)]

    factors, pivots = ir.for_loop(count, step, [a, ir.full((*a.shape[:-2], count), 0, DType.I32)])
    return factors, pivots, first_failure(ir.eq(diagonal(factors), 0))


def row_order(pivots: Value, size: Size) -> Value:
    """For each row of the factors, the row of the matrix that it came from, as a column."""
    places = ir.convert(pivots, DType.I64)[..., None] - 1
    start = ir.broadcast(ir.iota(size)[:, None], (*pivots.shape[:-1], size, 1))
    return ir.for_loop(pivots.shape[-1], lambda k, order: exchange(order, k, row(places, k)), [start])[0]


def lu_solve(factors: Value, pivots: Value, b: Value, *, transposed: bool = False) -> Value:
    b = with_batch(b, factors)
    order = ir.broadcast(row_order(pivots, factors.shape[-1]), b.shape)
    if not transposed:
        return substitute(
            factors, substitute(factors, ir.gather(b, order, -2), upper=False, unit=True), upper=True
        )
    flipped = ir.swap_axes(factors)
    x = substitute(flipped, substitute(flipped, b, upper=False), upper=True, unit=True)
    return ir.scatter(x, order, x, -2)


def permutation_sign(pivots: Value, dtype: DType) -> Value:
    stayed = ir.eq(pivots, ir.iota(pivots.shape[-1], DType.I32) + 1)
    return ir.reduce_prod(ir.select(stayed, ir.constant(1, dtype), -1), -1)
