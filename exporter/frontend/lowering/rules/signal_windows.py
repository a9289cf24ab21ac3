"""Window functions. A periodic window is a symmetric one with one more point, less its last."""

from __future__ import annotations

import math

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.ir import Size, TensorType, Value

from .bessel import modified_first_kind


def _phases(length: Size, periodic: bool, out: TensorType) -> Value:
    """From -1 to 1. A single point is the centre."""
    span = ir.smax(length - (not periodic), 1)
    phases = (ir.iota(length, out.dtype.accumulator) * 2 - span) / span
    return ir.select(ir.constant(length) > 1, phases, 0)


@widened(aten.hamming_window)
def hamming(
    length: Size, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, out: TensorType
) -> Value:
    return ir.select(
        ir.constant(length) > 1, ir.cos(_phases(length, periodic, out) * math.pi) * beta + alpha, 1
    )


@widened(aten.hann_window)
def hann(length: Size, periodic: bool = True, *, out: TensorType) -> Value:
    return hamming(length, periodic, 0.5, 0.5, out=out)


@widened(aten.blackman_window)
def blackman(length: Size, periodic: bool = True, *, out: TensorType) -> Value:
    angles = _phases(length, periodic, out) * math.pi
    return ir.cos(angles * 2) * 0.08 + ir.cos(angles) * 0.5 + 0.42


@widened(aten.bartlett_window)
def bartlett(length: Size, periodic: bool = True, *, out: TensorType) -> Value:
    return 1 - ir.abs_(_phases(length, periodic, out))


@widened(aten.kaiser_window)
def kaiser(length: Size, periodic: bool = True, beta: float = 12.0, *, out: TensorType) -> Value:
    phases = _phases(length, periodic, out)
    peak = modified_first_kind(0, ir.constant(beta, phases.dtype))
    return modified_first_kind(0, ir.sqrt(ir.abs_(1 - phases * phases)) * beta) / peak
