"""QR by Householder reflections, stored and signed as in LAPACK."""

from __future__ import annotations

from exporter import ir
from exporter.ir import Size, Value

from .parts import column, grid, identity, row, with_batch


def triangularize(a: Value) -> tuple[Value, Value]:
    """R with the reflectors below its diagonal, and the reflectors' weights."""
    rows, columns = grid(a)
    count = ir.smin(*a.shape[-2:])

    def step(k: Value, a: Value, weights: Value) -> list[Value]:
        whole = column(a, k)
        head, tail = row(whole, k), ir.select(rows > k, whole, 0)
        largest = ir.reduce_max(ir.abs_(tail), -2, keepdims=True)
        done = ir.eq(largest, 0)
        scale = ir.maximum(largest, ir.abs_(head))
        scale = ir.select((scale > 2.0**32) | (scale < 2.0**-32), scale, 1)
        part = ir.select(rows >= k, whole / scale, 0)
        length = ir.sqrt(ir.reduce_sum(part * part, -2, keepdims=True)) * scale
        top = ir.select(done, head, ir.select(ir.sign_bit(head), length, -length))
        weight = ir.select(done, 0, (top - head) / top)
        vector = ir.select(ir.eq(rows, k), 1, tail / ir.select(done, 1, head - top))
        stored = ir.select(rows > k, vector, ir.select(ir.eq(rows, k), top, whole))
        a = ir.select(columns > k, _reflect(a, vector, weight), ir.select(ir.eq(columns, k), stored, a))
        return [a, ir.select(ir.eq(ir.iota(count), k), weight[..., 0], weights)]

    packed, weights = ir.for_loop(count, step, [a, ir.full((*a.shape[:-2], count), 0, a.dtype)])
    return packed, weights


def _reflect(b: Value, vector: Value, weight: Value) -> Value:
    return b - vector * (weight * (ir.swap_axes(vector) @ b))


def apply_q(packed: Value, weights: Value, b: Value, *, transposed: bool = False) -> Value:
    """Q b, where Q is the product of the reflections."""
    rows, _ = grid(packed)
    count = weights.shape[-1]

    def step(done: Value, b: Value) -> Value:
        k = done if transposed else (count - 1) - done
        vector = ir.select(rows > k, column(packed, k), ir.convert(ir.eq(rows, k), b.dtype))
        return _reflect(b, vector, column(weights[..., None, :], k))

    return ir.for_loop(count, step, [with_batch(b, packed)])[0]


def leading_q(packed: Value, weights: Value, width: Size) -> Value:
    return apply_q(packed, weights, identity((*packed.shape[:-1], width), packed.dtype))
