"""Bessel functions of order 0 and 1, and the Airy function.

Each is fitted after its growth, its oscillation and its singularity at zero are taken out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from exporter import ir
from exporter.frontend.lowering.fitting import piecewise, special
from exporter.frontend.lowering.registry import aten, pointwise, prims
from exporter.ir import Value

# From here on, the fits are in 1 / x.
_FAR = 8
_NEAR_EDGES = (0.0, 2.0, 4.5, 8.0)
_FAR_EDGES = (0.0, 1 / 16, 1 / 8)
_INEXACT_EDGES = (2.0, 3.5, 5.0, 8.0, 12.0, 16.0)

Function = Callable[[float], float]


@functools.cache
def _over_power(name: str, order: int) -> Function:
    return lambda x: float(special(name, x)) / x**order


@functools.cache
def _envelope(name: str, *leading: float, part: str = "real") -> Function:
    return lambda t: float(getattr(special(name, *leading, 1 / t), part)) / math.sqrt(t)


@functools.cache
def _regular_part(second: str, first: str, factor: float, order: int) -> Function:
    """A function of the second kind, less its logarithmic term and times its pole."""
    return lambda x: float(special(second, x) - factor * math.log(x) * special(first, x)) * x**order


def _near(name: str, order: int, x: Value, edges: tuple[float, ...] = _NEAR_EDGES) -> Value:
    fit = piecewise(x, _over_power(name, order), edges)
    return fit * x if order else fit


def _singular(
    second: str, first: str, factor: float, order: int, x: Value, edges: tuple[float, ...]
) -> Value:
    regular = piecewise(x, _regular_part(second, first, factor, order), edges)
    result = (regular / x if order else regular) + ir.log(x) * factor * _near(first, order, x, edges)
    return ir.select(ir.eq(x, 0), math.inf if second[0] == "k" else -math.inf, result)


def _waves(order: float, x: Value) -> tuple[Value, Value]:
    """J and Y for large x, from the Hankel function."""
    real, imag = (
        ir.approximate(1 / x, _envelope("hankel1e", order, part=part), 0.0, 1 / _FAR) * ir.rsqrt(x)
        for part in ("real", "imag")
    )
    return real * ir.cos(x) - imag * ir.sin(x), real * ir.sin(x) + imag * ir.cos(x)


@functools.cache
def _in_pytorch(name: str) -> Function:
    return lambda x: float(getattr(torch.special, name)(torch.tensor(x, dtype=torch.float64, device="cpu")))


def _follow_pytorch(name: str, x: Value, exact: Value, edges: tuple[float, ...]) -> Value:
    """Between these edges PyTorch's own values are off, by far more than float64's rounding."""
    if x.dtype is not ir.DType.F64:
        return exact
    return ir.select((x >= edges[0]) & (x < edges[-1]), piecewise(x, _in_pytorch(name), edges), exact)


def _signed(order: int, x: Value, result: Value) -> Value:
    return ir.select(x < 0, -result, result) if order else result


def _j(order: int, x: Value) -> Value:
    size = ir.abs_(x)
    exact = ir.select(size < _FAR, _near(f"j{order}", order, size), _waves(order, size)[0])
    return _signed(order, x, _follow_pytorch(f"bessel_j{order}", size, exact, _INEXACT_EDGES))


def _y(order: int, x: Value) -> Value:
    near = _singular(f"y{order}", f"j{order}", 2 / math.pi, order, x, _NEAR_EDGES)
    exact = ir.select(x < _FAR, near, _waves(order, x)[1])
    return _follow_pytorch(f"bessel_y{order}", x, exact, _INEXACT_EDGES)


def _scaled_i(order: int, x: Value) -> Value:
    size, name = ir.abs_(x), f"i{order}e"
    far = piecewise(1 / size, _envelope(name), _FAR_EDGES) * ir.rsqrt(size)
    return _signed(order, x, ir.select(size < _FAR, _near(name, order, size), far))


def modified_first_kind(order: int, x: Value) -> Value:
    return _scaled_i(order, x) * ir.exp(ir.abs_(x))


def _k(order: int, x: Value, scaled: bool = False) -> Value:
    near = _singular(f"k{order}", f"i{order}", 2 * order - 1, order, x, (0.0, 1.0))
    far = piecewise(1 / x, _envelope(f"k{order}e"), (0.0, 0.1, 0.35, 1.0)) * ir.rsqrt(x)
    return ir.select(x < 1, near * ir.exp(x), far) if scaled else ir.select(x < 1, near, far * ir.exp(-x))


for _order in (0, 1):
    for _function, _names in (
        (_j, ["special_bessel_j{}", "bessel_j{}"]),
        (_y, ["special_bessel_y{}"]),
        (modified_first_kind, [("i0", "special_i1")[_order], "special_modified_bessel_i{}", "bessel_i{}"]),
        (_scaled_i, ["special_i{}e", "bessel_i{}e"]),
        (_k, ["special_modified_bessel_k{}"]),
        (functools.partial(_k, scaled=True), ["special_scaled_modified_bessel_k{}"]),
    ):
        _named = [name.format(_order) for name in _names]
        _ops = [getattr(prims if name.startswith("bessel") else aten, name) for name in _named]
        pointwise(*_ops)(functools.partial(_function, _order))


def _airy(x: float) -> float:
    return float(special("airy", x)[0])


def _airy_decay(x: float) -> float:
    return float(special("airye", x)[0])


@pointwise(aten.special_airy_ai)
def airy(x: Value) -> Value:
    size, edge = ir.abs_(x), (_FAR * 1.5) ** (2 / 3)
    phase = size * ir.sqrt(size) * (2 / 3)
    j, y = _waves(1 / 3, phase)
    negative = ir.select(
        x > -edge, piecewise(x, _airy, (-edge, -3.5, -1.5, 1.0)), (j - y / math.sqrt(3)) * ir.sqrt(size) / 2
    )
    negative = _follow_pytorch("airy_ai", x, negative, (-6.0, -4.0, -3.0, -2.09))
    far = (
        ir.approximate(1 / phase, _envelope("kve", 1 / 3), 0.0, 1 / _FAR)
        * ir.sqrt(size / (phase * 3))
        / math.pi
    )
    positive = ir.select(x < edge, piecewise(x, _airy_decay, (1.0, 2.5, edge)), far) * ir.exp(-phase)
    return ir.select(x < 1, negative, ir.select((x > 110) & (x < math.inf), 0, positive))
