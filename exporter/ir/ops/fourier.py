"""The discrete Fourier transform, as small matrix products. Time is n log n, and memory is linear."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import Op, Value
from ..sizes import Size, bounds, ceildiv, product
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import like_first, same_type
from .matrix import matmul
from .shape import constant, convert, full_like, iota, pad_axis, reshape, slice_axis, swap_axes

# The rounding error of one product grows with its length, so lengths above the radix are split.
_RADIX = 16
_LONGEST_PRIME = 127
# A dynamic length is padded to a multiple of this, and that multiple is the one product of dynamic length.
_DYNAMIC_BLOCK = _RADIX**3

# Real and imaginary parts. An imaginary part of None is zero.
Pair = tuple[Value, Any]


def _count(length: Size) -> np.ndarray | Value:
    return np.arange(length) if isinstance(length, int) else iota(length)


def _roots(powers: np.ndarray | Value, order: Size, dtype: DType) -> Pair:
    """exp(-2 pi i powers / order), rounded once. The powers are integers, in an array or a value."""
    if isinstance(powers, Value):
        angle = convert(e.rem(powers, order), DType.F64) / order * (-2 * math.pi)
        return convert(e.cos(angle), dtype), convert(e.sin(angle), dtype)
    roots = np.exp(powers % order / order * -2j * np.pi)
    roots = np.where(4 * powers % order == 0, np.round(roots), roots)
    return constant(roots.real, dtype), constant(roots.imag, dtype)


def _table(rows: Size, columns: Size, order: Size, dtype: DType) -> Pair:
    count = _count if isinstance(order, int) else iota
    return _roots(count(rows)[:, None] * count(columns)[None, :], order, dtype)


def _times(x: Pair, y: Pair, multiply: Callable[[Value, Value], Value] = e.mul) -> Pair:
    real, imag = multiply(x[0], y[0]), multiply(x[0], y[1])
    return (real, imag) if x[1] is None else (real - multiply(x[1], y[1]), imag + multiply(x[1], y[0]))


def _each(x: Pair, function: Callable[..., Value], *args: object) -> Pair:
    return function(x[0], *args), None if x[1] is None else function(x[1], *args)


def _direct(x: Pair) -> Pair:
    shape, length = x[0].shape, x[0].shape[-1]
    rows = _each(x, reshape, (product(shape[:-1]), length))
    return _each(_times(rows, _table(length, length, length, x[0].dtype), matmul), reshape, shape)


def _split(x: Pair, radix: int, finish: Callable[[Pair], Pair]) -> Pair:
    """Cooley and Tukey's step: transforms of length `radix`, twiddles, then `finish` on the shorter rest."""
    *batch, length = shape = x[0].shape
    rest = length // radix
    x = _direct(_each(_each(x, reshape, (*batch, radix, rest)), swap_axes))
    x = finish(_each(_times(x, _table(rest, radix, length, x[0].dtype)), swap_axes))
    return _each(_each(x, swap_axes), reshape, shape)


def _blocks(x: Pair, block: int = _DYNAMIC_BLOCK) -> Pair:
    """For a dynamic length that is a multiple of the block."""
    return _split(x, _RADIX, lambda rest: _blocks(rest, block // _RADIX)) if block > 1 else _direct(x)


def _chirp_kernel(length: Size, padded: Size, dtype: DType, transform: Callable[[Pair], Pair]) -> Pair:
    """The spectrum of the conjugate chirp, laid out for a cyclic convolution."""
    if isinstance(length, int) and isinstance(padded, int):
        steps = np.minimum(np.arange(padded), padded - np.arange(padded))
        spectrum = np.fft.fft(np.exp(steps**2 % (2 * length) / length * 1j * np.pi)) / padded
        return constant(spectrum.real, dtype), constant(spectrum.imag, dtype)
    distance = e.minimum(iota(padded), padded - iota(padded))
    return _each(transform(_roots(-distance * distance, 2 * length, dtype)), e.div, padded)


def _chirp(x: Pair, padded: Size, transform: Callable[[Pair], Pair]) -> Pair:
    """Bluestein's method: any length as a cyclic convolution of length `padded`, at least twice as long."""
    length, dtype = x[0].shape[-1], x[0].dtype
    steps = _count(length)
    chirp = _roots(steps * steps, 2 * length, dtype)
    spectrum = transform(_each(_times(x, chirp), pad_axis, -1, 0, padded - length))
    spectrum = _times(spectrum, _chirp_kernel(length, padded, dtype, transform))
    # Exchanging the parts before and after a transform inverts it.
    return _times(_each(transform(spectrum[::-1])[::-1], slice_axis, -1, 0, length), chirp)


def _transform(x: Pair) -> Pair:
    length = x[0].shape[-1]
    longest = bounds(length)[1]
    if longest <= (_RADIX if isinstance(length, int) else _LONGEST_PRIME):
        return _direct(x)
    if isinstance(length, int):
        factors = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _LONGEST_PRIME + 1))
        if radix := next((factor for factor in factors if length % factor == 0), None):
            return _direct(x) if radix == length else _split(x, radix, _transform)
    if longest <= _DYNAMIC_BLOCK or isinstance(length, int):
        return _chirp(x, 1 << int(2 * longest - 2).bit_length(), _transform)
    return _chirp(x, ceildiv(2 * length - 1, _DYNAMIC_BLOCK) * _DYNAMIC_BLOCK, _blocks)


def _expand_fft(real: Value, imag: Value | None = None) -> Pair:
    if real.shape[-1] == 1:
        return real, full_like(real, 0) if imag is None else imag
    return _each(_transform(_each((real, imag), convert, real.dtype.accumulator)), convert, real.dtype)


def _fft_type(*parts: TensorType) -> tuple[TensorType, TensorType]:
    return (like_first(same_type(*parts)),) * 2


FFT = Op(
    "fft",
    _fft_type,
    expand=_expand_fft,
    signature="real, imag=None",
    traits={Trait.COMPOSITE, Trait.ROW_WISE},
    doc="The forward, unscaled Fourier transform along the last axis, which is not empty. A missing "
    "imaginary part is zero.",
)


def fft(real: Value, imag: Value | None = None) -> tuple[Value, Value]:
    return FFT(real) if imag is None else FFT(real, imag)
