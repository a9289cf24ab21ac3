"""Operators on complex tensors. Those that only move or add elements reuse their real rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exporter import ir
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.pairs import Complex, choose, packed, part_of
from exporter.frontend.lowering.promotion import result_dtype
from exporter.frontend.lowering.registry import (
    PARTWISE,
    aten,
    complex_pointwise,
    complex_rule,
    overloads,
    prims,
    rule,
)
from exporter.ir import DType, TensorType, Value

from .reductions import var

_ATEN_PARTWISE = """
    alias alias_copy detach detach_copy clone lift_fresh lift_fresh_copy _lazy_clone copy fill full
    full_like new_full scalar_tensor zeros zeros_like new_zeros zero _efficientzerotensor empty empty_like
    new_empty empty_strided new_empty_strided empty_permuted _unsafe_view _reshape_alias _reshape_copy
    squeeze squeeze_copy unsqueeze unsqueeze_copy expand expand_copy permute permute_copy t t_copy transpose
    transpose_copy flip roll slice slice_copy select select_copy split split_copy unsafe_split
    split_with_sizes split_with_sizes_copy unsafe_split_with_sizes unbind unbind_copy cat stack repeat
    constant_pad_nd slice_backward select_backward slice_scatter select_scatter tril triu diagonal
    diagonal_copy diag_embed diagonal_backward diagonal_scatter unfold unfold_copy unfold_backward where
    masked_fill masked_scatter index _unsafe_index index_put _unsafe_index_put index_select index_copy
    gather scatter_add take put neg sum mean cumsum trace reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward
"""
_PRIMS_PARTWISE = """
    view_of clone copy_strided fill full full_like scalar_tensor empty empty_strided empty_permuted reshape
    squeeze collapse collapse_view split_dim broadcast_in_dim transpose rev cat where neg sum
"""
PARTWISE.update(
    overloads(
        *(getattr(aten, name) for name in _ATEN_PARTWISE.split()),
        *(getattr(prims, name) for name in _PRIMS_PARTWISE.split()),
        *(aten.view.default, aten.view_copy.default, aten.scatter.src, aten.scatter.value),
    )
)

complex_rule(aten.view_as_real, aten.view_as_real_copy)(Complex.pack)
complex_rule(aten.view_as_complex, aten.view_as_complex_copy)(Complex.unpack)
complex_rule(aten.complex)(lambda real, imag: Complex(*ir.broadcast_all(real, imag)))
complex_rule(aten.polar)(lambda radius, angle: _turn(angle) * radius)
complex_rule(prims.real)(lambda z: z.real)
complex_rule(prims.imag)(lambda z: z.imag)
complex_rule(aten.ones, aten.ones_like, aten.new_ones)(lambda *_: 1)
# A lazy conjugate or negation is computed at once, so every value here is the one that the user sees.
complex_rule(aten._conj, aten._conj_copy, aten._conj_physical, aten.conj_physical)(Complex.conj)
complex_rule(prims.conj, prims.conj_physical)(Complex.conj)
complex_rule(aten._neg_view, aten._neg_view_copy)(lambda z: -z)
rule(aten._neg_view, aten._neg_view_copy)(ir.neg)


@complex_rule(aten._to_copy, prims.convert_element_type, prims.device_put)
def to_dtype(z: Any, *_: Any, out: TensorType, site: Site) -> Any:
    if site.node.meta["val"].is_complex():
        return z
    return ir.ne(z.real, 0) | ir.ne(z.imag, 0) if out.dtype is DType.BOOL else z.real


@complex_rule(aten.view.dtype, aten.view_copy.dtype)
def view_as_dtype(x: Any, _: DType, *, out: TensorType, site: Site) -> Any:
    stored = packed(x)
    if stored.dtype is not out.dtype:
        raise ir.Inexpressible("a complex tensor cannot be reinterpreted at another precision")
    if site.node.meta["val"].is_complex():
        return Complex.unpack(ir.reshape(stored, (*out.shape, 2)))
    return ir.reshape(stored, out.shape)


def _factor(item: Any, dtype: DType) -> Any:
    """A real factor stays real, which halves the work."""
    return Complex.of(item, dtype) if isinstance(item, (Complex, complex)) else ir.as_value(item, dtype)


def _scaled(z: Complex, factor: Any) -> Complex:
    return z if isinstance(factor, int) and factor == 1 else z * _factor(factor, z.real.dtype)


complex_pointwise(aten.add, prims.add)(lambda a, b, alpha=1: a + _scaled(b, alpha))
complex_pointwise(aten.sub, prims.sub)(lambda a, b, alpha=1: a - _scaled(b, alpha))
complex_pointwise(aten.rsub)(lambda a, b, alpha=1: b - _scaled(a, alpha))
complex_pointwise(aten.mm.default, aten.bmm.default)(lambda a, b: a @ b)
complex_pointwise(aten.dot)(lambda a, b: (a * b).map(ir.reduce_sum))
complex_pointwise(aten.vdot)(lambda a, b: (a.conj() * b).map(ir.reduce_sum))


@complex_rule(aten.mul, prims.mul)
def multiply(a: Any, b: Any, *, out: TensorType) -> Complex:
    a, b = (_factor(operand, out.dtype.accumulator) for operand in (a, b))
    return a * b if isinstance(a, Complex) else b * a


@complex_rule(aten.div.Tensor, aten.div.Scalar, prims.div)
def divide(a: Any, b: Any, *, out: TensorType) -> Complex:
    return Complex.of(a, out.dtype.accumulator) / _factor(b, out.dtype.accumulator)


def _is_inf(z: Complex) -> Value:
    return ir.is_inf(z.real) | ir.is_inf(z.imag)


def _equal(a: Any, b: Any) -> Value:
    dtype = result_dtype(part_of(a, False), part_of(b, False), 0.0)
    a, b = Complex.of(a, dtype), Complex.of(b, dtype)
    return ir.eq(a.real, b.real) & ir.eq(a.imag, b.imag)


complex_rule(aten.eq, prims.eq)(_equal)
complex_rule(aten.ne, prims.ne)(lambda a, b: ~_equal(a, b))
complex_rule(aten.isnan)(lambda z: ir.is_nan(z.real) | ir.is_nan(z.imag))
complex_rule(aten.isinf)(_is_inf)
complex_rule(prims.isfinite)(lambda z: (ir.abs_(z.real) < math.inf) & (ir.abs_(z.imag) < math.inf))


def _magnitude_factors(z: Complex) -> tuple[Value, Value]:
    """The larger part, and a factor from 1 to the root of 2. Their product may overflow where they do not."""
    a, b = ir.abs_(z.real), ir.abs_(z.imag)
    is_infinite = _is_inf(z)
    large = ir.select(is_infinite, math.inf, ir.maximum(a, b))
    ratio = ir.select(ir.eq(large, 0) | is_infinite, 0, ir.minimum(a, b) / large)
    return large, ir.sqrt(ratio * ratio + 1)


@complex_pointwise(aten.abs, prims.abs)
def magnitude(z: Complex) -> Value:
    return ir.mul(*_magnitude_factors(z))


@complex_pointwise(aten.angle)
def angle(z: Complex) -> Value:
    return ir.atan2(z.imag, z.real)


@complex_pointwise(aten.sgn)
def direction(z: Complex) -> Complex:
    size = magnitude(z)
    return z / ir.select(ir.eq(size, 0), 1, size)


def _turn(radians: Value) -> Complex:
    return Complex(ir.cos(radians), ir.sin(radians))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _reciprocal(z: Complex) -> Complex:
    return Complex.of(1, z.real.dtype) / z


# Beyond this, exp(-x) is lost beside exp(x), and exp(x) alone may overflow where a product with it does not.
_FAR = 40


def _grown(turn: Complex, x: Value, near: Complex, far: Complex) -> Complex:
    """Each part of `turn` times that of `near`, or times those of `far` and exp(x) if x is far."""
    root = ir.exp(x / 2)
    first, second = choose(x > _FAR, far * root, near), ir.select(x > _FAR, root, 1)
    real, imag = turn.real * first.real * second, turn.imag * first.imag * second
    return Complex(real, ir.select(ir.eq(turn.imag, 0) & ~(x <= _FAR), turn.imag, imag))


def _exp(z: Complex) -> Complex:
    growth, one = ir.exp(z.real), ir.full_like(z.real, 1)
    result = _grown(_turn(z.imag), z.real, Complex(growth, growth), Complex(one, one))
    is_gone = ir.eq(z.real, -math.inf) & ir.is_nan(result.real)
    return choose(is_gone, Complex.of(0, z.real.dtype), result)


def _expm1(z: Complex) -> Complex:
    half = ir.sin(z.imag / 2)
    near, far = ir.expm1(z.real) * ir.cos(z.imag) - 2 * half * half, _exp(z)
    return Complex(ir.select(z.real > _FAR, far.real, near), far.imag)


def _log(z: Complex) -> Complex:
    large, factor = _magnitude_factors(z)
    size = large * factor
    return Complex(ir.select(ir.is_inf(size), ir.log(large) + ir.log(factor), ir.log(size)), angle(z))


def _log1p(z: Complex) -> Complex:
    near = ir.log1p(z.real * (z.real + 2) + z.imag * z.imag) / 2
    far = _log(z + 1)
    return Complex(ir.select(magnitude(z) < 0.5, near, far.real), far.imag)


def _sqrt(z: Complex) -> Complex:
    part, factor = _magnitude_factors(z)
    share = ir.select(part > ir.abs_(z.real), ir.abs_(z.real) / part, 1)
    large = ir.sqrt(part) * ir.sqrt((factor + share) / 2)
    small = ir.select(ir.eq(large, 0), 0, ir.abs_(z.imag) / (2 * large))
    small = ir.select(ir.is_inf(z.imag), math.inf, small)
    imag = ir.select(z.real < 0, large, small)
    return Complex(ir.select(z.real < 0, small, large), ir.select(ir.sign_bit(z.imag), -imag, imag))


def _hyperbolic(x: Value) -> tuple[Value, Value]:
    """cosh and sinh."""
    cosh = (ir.exp(x) + ir.exp(-x)) / 2
    return cosh, (ir.expm1(x) - ir.expm1(-x)) / 2


def _sinh(z: Complex) -> Complex:
    (cosh, sinh), half = _hyperbolic(z.real), ir.full_like(z.real, 0.5)
    return _grown(
        _turn(z.imag), ir.abs_(z.real), Complex(sinh, cosh), Complex(ir.select(z.real < 0, -half, half), half)
    )


def _cosh(z: Complex) -> Complex:
    (cosh, sinh), half = _hyperbolic(z.real), ir.full_like(z.real, 0.5)
    return _grown(
        _turn(z.imag), ir.abs_(z.real), Complex(cosh, sinh), Complex(half, ir.select(z.real < 0, -half, half))
    )


def _tanh(z: Complex) -> Complex:
    cosh, sinh = _hyperbolic(ir.clamp(z.real, -_FAR, _FAR))
    turn = _turn(ir.select(ir.is_inf(z.real), 0, z.imag))
    return Complex(sinh * cosh, turn.real * turn.imag) / (sinh * sinh + turn.real * turn.real)


_FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "sqrt": _sqrt, "reciprocal": _reciprocal,
    "sinh": _sinh, "cosh": _cosh, "tanh": _tanh,
    "exp2": lambda z: _exp(z * math.log(2)),
    "log2": lambda z: _log(z) / math.log(2),
    "log10": lambda z: _log(z) / math.log(10),
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "cos": lambda z: _cosh(_times_i(z)),
    "sin": lambda z: -_times_i(_sinh(_times_i(z))),
    "tan": lambda z: -_times_i(_tanh(_times_i(z))),
}  # fmt: skip
for _name, _function in _FUNCTIONS.items():
    complex_pointwise(getattr(aten, _name), getattr(prims, _name))(_function)
complex_pointwise(aten.sigmoid)(lambda z: _reciprocal(_exp(-z) + 1))

_FIXED_POWERS: dict[Any, Callable[[Complex], Complex]] = {
    0: lambda z: Complex.of(1, z.real.dtype),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: _sqrt,
    -0.5: _FUNCTIONS["rsqrt"],
    -1: _reciprocal,
    -2: lambda z: _reciprocal(z * z),
}


def _bearing(z: Complex) -> Complex:
    """A finite number in the direction of z."""
    of_infinity = z.map(lambda part: ir.select(ir.is_inf(part), ir.clamp(part, -1, 1), 0))
    return choose(_is_inf(z), of_infinity, z.map(lambda part: ir.select(ir.is_nan(part), 0, part)))


@complex_pointwise(aten.pow, prims.pow)
def power(base: Complex, exponent: Complex, *, site: Site) -> Complex:
    number = site.node.args[1]
    if isinstance(number, (int, float, complex)) and number in _FIXED_POWERS:
        return _FIXED_POWERS[number](base)
    logarithm = _log(base)
    product = exponent * logarithm
    # C's product of an infinity is infinite even where both parts come out as NaN, and keeps its direction.
    is_lost = ir.is_nan(product.real) & ir.is_nan(product.imag) & (_is_inf(exponent) | _is_inf(logarithm))
    vanishes = is_lost & ((_bearing(exponent) * _bearing(logarithm)).real < 0)
    return choose(vanishes, Complex.of(0, base.real.dtype), _exp(product))


@complex_rule(aten.cumprod.default)
def running_product(z: Any, dim: int, *, out: TensorType) -> Complex:
    def combine(*parts: Value) -> list[Value]:
        product = Complex(*parts[:2]) * Complex(*parts[2:])
        return [product.real, product.imag]

    z = Complex.of(z, out.dtype)
    return Complex(*ir.prefix_scan(combine, [z.real, z.imag], [1, 0], dim)) if out.rank else z


@complex_rule(aten.prod.default, aten.prod.dim_int)
def product(z: Any, dim: int | None = None, _: bool = False, *, out: TensorType) -> Complex:
    z = Complex.of(z, out.dtype)
    z = z.map(ir.flatten) if dim is None or not z.real.rank else z.map(ir.move_axis, dim, 0)
    z = Complex(ir.pad_axis(z.real, 0, 1, 0, 1), ir.pad_axis(z.imag, 0, 1, 0, 0))
    return running_product(z, 0, out=z.real.type).map(lambda part: ir.reshape(part[-1], out.shape))


@complex_rule(aten.var.correction)
def variance(z: Complex, dims: Any, **options: Any) -> Value:
    return var(z.real, dims, **options) + var(z.imag, dims, **options)


@complex_rule(aten.std.correction)
def deviation(z: Complex, dims: Any, **options: Any) -> Value:
    return ir.sqrt(variance(z, dims, **options))
