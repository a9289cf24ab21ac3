"""A complex tensor while it is lowered: two real values. The IR itself has no complex dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from exporter import ir


@dataclass(frozen=True)
class Complex:
    """Both parts have one type. The operators also take a real value or a real number."""

    real: ir.Value
    imag: ir.Value

    @staticmethod
    def of(item: Any, dtype: ir.DType) -> Complex:
        """Any tensor or number, with parts of that dtype."""
        if isinstance(item, (Complex, complex)):
            return Complex(ir.as_value(item.real, dtype), ir.as_value(item.imag, dtype))
        real = ir.as_value(item, dtype)
        return Complex(real, ir.full_like(real, 0))

    @staticmethod
    def unpack(stored: ir.Value) -> Complex:
        return Complex(stored[..., 0], stored[..., 1])

    def pack(self) -> ir.Value:
        """The form at the boundary: a last axis of size 2."""
        return ir.stack([self.real, self.imag], -1)

    def map(self, function: Callable[..., ir.Value], *args: Any) -> Complex:
        return Complex(function(self.real, *args), function(self.imag, *args))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return self.map(ir.neg)

    def __add__(self, other: Any) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(*ir.broadcast_all(self.real + other, self.imag))

    def __sub__(self, other: Any) -> Complex:
        return self + -other

    def __mul__(self, other: Any) -> Complex:
        return self.product(ir.mul, other)

    def __matmul__(self, other: Any) -> Complex:
        return self.product(ir.matmul, other)

    def product(self, multiply: Callable[[Any, Any], ir.Value], other: Any) -> Complex:
        if not isinstance(other, Complex):
            return self.map(multiply, other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    def __truediv__(self, other: Any) -> Complex:
        if not isinstance(other, Complex):
            return self.map(ir.div, other)
        # Smith's method, as in eager: no square overflows, and one infinite part in the divisor gives zero.
        is_flat = ir.abs_(other.real) >= ir.abs_(other.imag)
        top, bottom = (choose(is_flat, z, Complex(z.imag, -z.real)) for z in (self, other))
        ratio = bottom.imag / bottom.real
        turned = Complex(top.real + top.imag * ratio, top.imag - top.real * ratio)
        quotient = turned / (bottom.real + bottom.imag * ratio)
        return choose(is_flat & ir.eq(bottom.real, 0), self / ir.abs_(bottom.real), quotient)


def choose(condition: ir.Value, chosen: Complex, otherwise: Complex) -> Complex:
    return Complex(
        ir.select(condition, chosen.real, otherwise.real), ir.select(condition, chosen.imag, otherwise.imag)
    )


def packed(item: Any) -> ir.Value:
    return item.pack() if isinstance(item, Complex) else item


def unpacked(stored: ir.Value, fake: Any) -> Any:
    return Complex.unpack(stored) if fake.is_complex() else stored


def part_of(item: Any, imaginary: bool) -> Any:
    """One part of a tensor or a number, or of each in a list. A real one has an imaginary part of zero."""
    if isinstance(item, list):
        return [part_of(element, imaginary) for element in item]
    if isinstance(item, (Complex, complex)):
        return item.imag if imaginary else item.real
    if not imaginary or item is None:
        return item
    return ir.full_like(item, 0) if isinstance(item, ir.Value) else 0
