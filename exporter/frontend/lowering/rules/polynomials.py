"""Orthogonal polynomials, by their recurrences. The degree is a tensor, so these are loops."""

from __future__ import annotations

import math
from collections.abc import Callable

from exporter import ir
from exporter.frontend.lowering.registry import aten, pointwise
from exporter.ir import DType, Value

# From x, k and the polynomials of degree k and k - 1, that of degree k + 1.
Recurrence = Callable[[Value, Value, Value, Value], Value]


def _evaluate(x: Value, degree: Value, linear: Callable[[Value], Value], recurrence: Recurrence) -> Value:
    x, degree = ir.broadcast_all(x, ir.select(ir.abs_(degree) < 2.0**63, ir.trunc(degree), -1))

    def step(now: Value, before: Value, k: Value, x: Value, degree: Value) -> list[Value]:
        order = ir.convert(k, x.dtype)
        return [ir.select(order < degree, recurrence(x, order, now, before), now), now, k + 1]

    def unfinished(now: Value, _: Value, k: Value, x: Value, degree: Value) -> Value:
        return ir.reduce_any((ir.convert(k, x.dtype) < degree) & ~ir.is_nan(now))

    carried = [linear(x), ir.full_like(x, 1), ir.constant(1, DType.I64)]
    result = ir.while_loop(unfinished, step, carried, [x, degree])[0]
    return ir.select(degree < 0, 0, ir.select(degree < 1, 1, result))


def _chebyshev(slope: int, offset: int, shifted: bool) -> Callable[[Value, Value], Value]:
    def lower(x: Value, degree: Value) -> Value:
        x = x * 2 - 1 if shifted else x
        return _evaluate(
            x, degree, lambda x: x * slope + offset, lambda x, _, now, before: x * 2 * now - before
        )

    return lower


for _kind, _linear in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    pointwise(getattr(aten, f"special_chebyshev_polynomial_{_kind}"))(_chebyshev(*_linear, False))
    pointwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"))(_chebyshev(*_linear, True))


def _hermite(gain: int) -> Callable[[Value, Value], Value]:
    def lower(x: Value, degree: Value) -> Value:
        result = _evaluate(
            x, degree, lambda x: x * gain, lambda x, k, now, before: (x * now - k * before) * gain
        )
        highest = 512 if x.dtype is DType.F64 else 128  # PyTorch gives up above it.
        return ir.select((degree >= highest + 1) & (degree < 2.0**63), math.nan, result)

    return lower


pointwise(aten.special_hermite_polynomial_h)(_hermite(2))
pointwise(aten.special_hermite_polynomial_he)(_hermite(1))


@pointwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Value, degree: Value) -> Value:
    return _evaluate(
        x, degree, lambda x: 1 - x, lambda x, k, now, before: ((k * 2 + (1 - x)) * now - k * before) / (k + 1)
    )


@pointwise(aten.special_legendre_polynomial_p)
def legendre(x: Value, degree: Value) -> Value:
    return _evaluate(
        x, degree, lambda x: x, lambda x, k, now, before: ((k * 2 + 1) * x * now - k * before) / (k + 1)
    )
