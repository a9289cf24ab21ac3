"""Symmetric eigenvalues and singular values by Jacobi rotations, many disjoint ones at a time.

In round r of a sweep, index i is paired with (r - i) mod n, so that every pair meets once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from exporter import ir
from exporter.ir import DType, Size, Value

from .parts import diagonal, grid, identity, nan_where, scale_of
from .reflections import leading_q, triangularize

_MOST_SWEEPS = 60

# Takes the partner of each index, then the matrices. Gives a flag for each index whose pair was still far
# from settled, then the new matrices.
Round = Callable[..., Sequence[Value]]


def _sweep_until_settled(one_round: Round, matrices: Sequence[Value]) -> list[Value]:
    size, batch = matrices[0].shape[-1], matrices[0].shape[:-2]

    def step(turn: Value, moved: Value, *matrices: Value) -> list[Value]:
        far, *rotated = one_round(ir.rem(turn + size - ir.iota(size), size), *matrices)
        return [moved | far, *rotated]

    def sweep(count: Value, _: Value, *matrices: Value) -> list[Value]:
        moved, *rotated = ir.for_loop(size, step, [ir.full((*batch, size), False, DType.BOOL), *matrices])
        return [count + 1, ir.reduce_any(moved, -1), *rotated]

    _, unsettled, *results = ir.while_loop(
        lambda count, moved, *_: (count < _MOST_SWEEPS) & ir.reduce_any(moved),
        sweep,
        [ir.constant(0, DType.I64), ir.full(batch, True, DType.BOOL), *matrices],
    )
    ir.require(~unsettled, "the eigenvalues or singular values of a matrix do not converge")
    return results


def _tangent(own: Value, shared: Value, partners: Value) -> Value:
    """For each index, that of the smaller angle that clears `shared` from the pair's 2 by 2 matrix."""
    indices = ir.iota(partners.shape[0])
    cotangent = (ir.take(own, partners, -1) - own) / (2 * shared)
    size = 1 / (ir.abs_(cotangent) + ir.sqrt(cotangent * cotangent + 1))
    positive = (cotangent > 0) | (ir.eq(cotangent, 0) & (indices < partners))
    return ir.select(ir.eq(shared, 0), 0, ir.select(positive, size, -size))


def _rotate(a: Value, tangent: Value, partners: Value, axis: int) -> Value:
    """As a small correction to each element, which rounds less than a product with the cosine."""
    tangent = ir.unsqueeze(tangent, -3 - axis)
    secant = ir.sqrt(tangent * tangent + 1)
    return a - tangent / secant * (ir.take(a, partners, axis) + tangent / (secant + 1) * a)


def _is_far(own: Value, shared: Value, partners: Value, tolerance: Value | float, noise: Value) -> Value:
    root = ir.sqrt(ir.abs_(own))
    other = ir.take(root, partners, -1)
    return (ir.abs_(shared) > root * other * tolerance) & (ir.abs_(shared) > noise)


def _in_order(values: Value, descending: bool, *vectors: Value) -> list[Value]:
    values, order = ir.sort(values, -1, descending)
    return [
        values,
        *(ir.gather(basis, ir.broadcast(order[..., None, :], basis.shape), -1) for basis in vectors),
    ]


def _peak(a: Value) -> Value:
    return ir.reduce_max(ir.abs_(a), (-2, -1))


def eigh(a: Value) -> list[Value]:
    """Ascending eigenvalues, and eigenvectors as columns. Only the lower triangle is read."""
    rows, columns = grid(a)
    a = ir.select(rows >= columns, a, ir.swap_axes(a))
    scale, size, epsilon = scale_of(a), a.shape[-1], float(a.dtype.finfo.eps)
    a = a / scale
    noise = _peak(a)[..., None] * (epsilon / 64)

    def one_round(partners: Value, a: Value, vectors: Value) -> list[Value]:
        indices, own = ir.iota(size), diagonal(a)
        place = ir.maximum(indices, partners) * size + ir.minimum(indices, partners)
        shared = ir.select(ir.eq(indices, partners), 0, ir.take(ir.flatten(a, a.rank - 2), place, -1))
        tangent = _tangent(own, shared, partners)
        a = _rotate(_rotate(a, tangent, partners, -1), tangent, partners, -2)
        a = ir.select(ir.eq(rows, partners), 0, a)
        a = ir.select(ir.eq(rows, columns), (own - tangent * shared)[..., None], a)
        return [
            _is_far(own, shared, partners, 8 * epsilon, noise),
            a,
            _rotate(vectors, tangent, partners, -1),
        ]

    settled, vectors = _sweep_until_settled(one_round, [a, identity(a.shape, a.dtype)])
    failed = ~(_peak(a) < math.inf)
    return [
        nan_where(failed, result) for result in _in_order(diagonal(settled) * scale[..., 0], False, vectors)
    ]


def svd(a: Value, width: Size | None) -> list[Value]:
    """For a matrix that is not wide: descending values and, given a `width` for U, also U and V."""
    scale, size, epsilon = scale_of(a), a.shape[-1], float(a.dtype.finfo.eps)
    a = a / scale
    tolerance = ir.sqrt(ir.constant(a.shape[-2], a.dtype)) * (4 * epsilon)
    floor = _peak(a)[..., None] * (epsilon / 64)

    def one_round(partners: Value, a: Value, *right: Value) -> list[Value]:
        own, shared = ir.reduce_sum(a * a, -2), ir.reduce_sum(a * ir.take(a, partners, -1), -2)
        # Both members of a pair must see the very same number.
        indices = ir.iota(size)
        shared = ir.select(ir.eq(indices, partners), 0, ir.take(shared, ir.minimum(indices, partners), -1))
        tangent = _tangent(own, shared, partners)
        noise = ir.sqrt(ir.maximum(own, ir.take(own, partners, -1))) * floor * epsilon
        far = _is_far(own, shared, partners, tolerance, noise)
        return [far, *(_rotate(matrix, tangent, partners, -1) for matrix in (a, *right))]

    right = [] if width is None else [identity((*a.shape[:-2], size, size), a.dtype)]
    settled, *right = _sweep_until_settled(one_round, [a, *right])
    values = ir.sqrt(ir.reduce_sum(settled * settled, -2)) * scale[..., 0]
    values, settled, *vectors = _in_order(values, True, settled, *right)
    if width is not None:
        # The columns are orthogonal already. QR normalises them, and fills in for those that are zero.
        packed, weights = triangularize(settled)
        flipped = ir.pad_axis(diagonal(packed), -1, 0, width - size)[..., None, :] < 0
        left = leading_q(packed, weights, width)
        vectors.insert(0, ir.select(flipped, -left, left))
    return [nan_where(~(_peak(a) < math.inf), result) for result in (values, *vectors)]
