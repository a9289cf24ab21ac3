"""The three transforms that all of torch.fft, stft and istft come down to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exporter import ir
from exporter.frontend.lowering.pairs import Complex
from exporter.frontend.lowering.registry import aten, complex_rule
from exporter.ir import Size, TensorType, Value


def _along(x: Any, axis: int, forward: bool = True) -> Complex:
    parts = [x] if isinstance(x, Value) else [x.real, x.imag]
    order = 1 if forward else -1  # Exchanging the parts before and after a transform inverts it.
    result = ir.fft(*[ir.move_axis(part, axis, -1) for part in parts[::order]])
    return Complex(*result[::order]).map(ir.move_axis, -1, axis)


def _normalized(x: Any, count: Size, normalization: int, dtype: ir.DType) -> Any:
    """The divisor is 1, the root of the count, or the count."""
    divisor = ir.constant(count, dtype)
    return x / (ir.sqrt(divisor) if normalization == 1 else divisor) if normalization else x


@complex_rule(aten._fft_c2c.default)
def complex_to_complex(
    x: Complex, dims: Sequence[int], normalization: int, forward: bool, *, out: TensorType
) -> Complex:
    for axis in dims:
        x = _along(x, axis, forward)
    return _normalized(x, ir.product(out.shape[axis] for axis in dims), normalization, out.dtype)


@complex_rule(aten._fft_r2c.default)
def real_to_complex(
    x: Value, dims: Sequence[int], normalization: int, _: bool, *, out: TensorType
) -> Complex:
    *others, last = dims
    spectrum = _along(x, last).map(ir.slice_axis, last, 0, out.shape[last])
    for axis in others:
        spectrum = _along(spectrum, axis)
    return _normalized(spectrum, ir.product(x.shape[axis] for axis in dims), normalization, out.dtype)


@complex_rule(aten._fft_c2r.default)
def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Size) -> Value:
    *others, last = dims
    for axis in others:
        x = _along(x, axis, forward=False)
    # The missing half mirrors the given one, so each term that has a mirror image counts twice.
    given, dtype = length // 2 + 1, x.real.dtype
    x = x.map(ir.slice_axis, last, 0, given)
    steps = ir.positions(x.real.shape, last)
    mirrored = (steps > 0) & (steps * 2 < length)
    x = Complex(
        ir.select(mirrored, x.real * 2, x.real), ir.select(mirrored, x.imag * 2, ir.constant(0, dtype))
    )
    signal = _along(x.map(ir.pad_axis, last, 0, length - given), last, forward=False).real
    return _normalized(signal, ir.product(signal.shape[axis] for axis in dims), normalization, dtype)
