"""torch.linalg. A factorization's status is checked where eager checks it."""

from __future__ import annotations

import math
from typing import Any

import torch

from exporter import ir
from exporter.frontend.capture.least_squares import least_squares
from exporter.frontend.lowering.driver import Site
from exporter.frontend.lowering.matrices import elimination, indefinite, jacobi, reflections
from exporter.frontend.lowering.matrices.elimination import substitute
from exporter.frontend.lowering.matrices.parts import diagonal, grid, identity, nan_where, upper_part
from exporter.frontend.lowering.registry import aten, complex_rule, decomposition, rule, widened
from exporter.ir import DType, TensorType, Value

from .assertions import factorization_succeeded


def _flipped(a: Value, flip: bool = True) -> Value:
    return ir.swap_axes(a) if flip else a


def _checked_pivots(pivots: Value, rows: ir.Size) -> Value:
    return ir.in_range(pivots, 1, rows, "a pivot is not the number of a row")


def _empty(out: TensorType) -> Value:
    """A result that the call did not ask for."""
    return ir.full(out.shape, 0, out.dtype)


@widened(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Value, *, upper: bool, check_errors: bool = True) -> tuple[Value, Value]:
    factor, status = elimination.cholesky(_flipped(a, upper))
    if check_errors:
        factorization_succeeded(status, "cholesky")
    return nan_where(status > 0, _flipped(factor, upper)), status


@widened(aten.cholesky.default)
def cholesky(a: Value, upper: bool) -> Value:
    return cholesky_ex(a, upper=upper)[0]


@widened(aten.cholesky_solve.default, aten._cholesky_solve_helper.default)
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = _flipped(factor, upper)
    return substitute(_flipped(lower), substitute(lower, b, upper=False), upper=True)


@widened(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    inverse = substitute(_flipped(factor, upper), identity(factor.shape, factor.dtype), upper=False)
    ir.require(ir.ne(diagonal(factor), 0), "cholesky_inverse: a factor is singular")
    return _flipped(inverse) @ inverse


@widened(aten.linalg_solve_triangular.default)
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    x = substitute(_flipped(a, not left), _flipped(b, not left), upper=upper == left, unit=unitriangular)
    return _flipped(x, not left)


@widened(aten.triangular_solve.default)
def triangular_solve(b: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> tuple[Value, Value]:
    return substitute(_flipped(a, transpose), b, upper=upper != transpose, unit=unit), a


@widened(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Value, *, pivot: bool, check_errors: bool) -> tuple[Value, Value, Value]:
    if not pivot:
        raise ir.Inexpressible("LU without pivoting is not supported")
    factors, pivots, status = elimination.lu(a)
    if check_errors:
        factorization_succeeded(status, "linalg.lu_factor")
    return factors, pivots, status


def _unpacked(
    factors: Value, pivots: Value, with_data: bool, with_pivots: bool, *, out: list[TensorType]
) -> list[Value]:
    results = [_empty(result) for result in out]
    (rows, columns), count = grid(factors), ir.smin(*factors.shape[-2:])
    if with_pivots:
        results[0] = ir.eq(rows, _flipped(elimination.row_order(pivots, factors.shape[-2])))
    if with_data:
        lower = ir.select(rows > columns, factors, identity(factors.shape[-2:], factors.dtype))
        results[1:] = lower[..., :count], upper_part(factors)[..., :count, :]
    return results


@widened(aten.lu_unpack.default)
def lu_unpack(
    factors: Value, pivots: Value, with_data: bool, with_pivots: bool, *, out: list[TensorType]
) -> list[Value]:
    pivots = _checked_pivots(pivots, factors.shape[-2]) if with_pivots else pivots
    return _unpacked(factors, pivots, with_data, with_pivots, out=out)


@widened(aten.linalg_lu.default)
def lu(a: Value, *, pivot: bool, out: list[TensorType]) -> list[Value]:
    return _unpacked(*lu_factor(a, pivot=pivot, check_errors=False)[:2], True, True, out=out)


def _solved(factors: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool = False) -> Value:
    x = elimination.lu_solve(factors, pivots, _flipped(b, not left), transposed=adjoint == left)
    return _flipped(x, not left)


@widened(aten.linalg_lu_solve.default)
def lu_solve(factors: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    return _solved(factors, _checked_pivots(pivots, factors.shape[-2]), b, left=left, adjoint=adjoint)


@widened(aten._linalg_solve_ex.default)
def solve(a: Value, b: Value, *, left: bool, check_errors: bool) -> tuple[Value, ...]:
    factors, pivots, status = elimination.lu(a)
    vectors = b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1])
    x = _solved(factors, pivots, b[..., None] if vectors else b, left=left)
    if check_errors:
        factorization_succeeded(status, "linalg.solve")
    return x[..., 0] if vectors else x, factors, pivots, status


@widened(aten.linalg_inv_ex.default)
def inverse(a: Value, *, check_errors: bool) -> tuple[Value, Value]:
    x, _, _, status = solve(a, identity(a.shape, a.dtype), left=True, check_errors=check_errors)
    return x, status


def _for_determinant(a: Value, site: Site) -> tuple[Value, Value, Value]:
    """PyTorch factors the transpose of a contiguous matrix, and its gradient formula counts on that."""
    factors, pivots, _ = elimination.lu(_flipped(a, site.node.args[0].meta["val"].is_contiguous()))
    return elimination.permutation_sign(pivots, a.dtype), factors, pivots


@widened(aten._linalg_det.default)
def det(a: Value, *, site: Site) -> tuple[Value, ...]:
    sign, factors, pivots = _for_determinant(a, site)
    return sign * ir.reduce_prod(diagonal(factors), -1), factors, pivots


@widened(aten._linalg_slogdet.default)
def slogdet(a: Value, *, site: Site) -> tuple[Value, ...]:
    sign, factors, pivots = _for_determinant(a, site)
    entries = diagonal(factors)
    signs = ir.convert(entries > 0, a.dtype) - ir.convert(entries < 0, a.dtype)
    return sign * ir.reduce_prod(signs, -1), ir.reduce_sum(ir.log(ir.abs_(entries)), -1), factors, pivots


@widened(aten.linalg_ldl_factor_ex.default)
def ldl_factor(a: Value, *, hermitian: bool, check_errors: bool) -> tuple[Value, Value, Value]:
    factors, pivots, status = indefinite.factor(a)
    if check_errors:
        factorization_succeeded(status, "linalg.ldl_factor")
    return factors, pivots, status


@widened(aten.linalg_ldl_solve.default)
def ldl_solve(factors: Value, pivots: Value, b: Value, *, hermitian: bool) -> Value:
    _checked_pivots(ir.abs_(pivots), factors.shape[-2])
    return indefinite.solve(factors, pivots, b)


decomposition(aten.linalg_lstsq.default)(least_squares)


@rule(aten.linalg_lstsq.default)
def lstsq(a: Value, *_: Any, driver: str | None, site: Site) -> list[Value]:
    solution, residuals, rank, values = site.lowering.decomposed(site.node, site.values)
    is_read = any(user.args[1] == 1 and user.users for user in site.node.users)
    if is_read and 0 not in residuals.shape and (driver or "").lower() != "gels":
        ir.require(
            ir.eq(rank, a.shape[-1]), "linalg.lstsq: a matrix lacks full rank, so there are no residuals"
        )
    return [solution, residuals, rank, values]


widened(aten.geqrf.default)(reflections.triangularize)


@widened(aten.linalg_householder_product.default)
def householder_product(packed: Value, weights: Value) -> Value:
    return reflections.leading_q(packed, weights, packed.shape[-1])


@widened(aten.ormqr.default)
def ormqr(packed: Value, weights: Value, b: Value, left: bool, transpose: bool) -> Value:
    x = reflections.apply_q(packed, weights, _flipped(b, not left), transposed=transpose == left)
    return _flipped(x, not left)


@widened(aten.linalg_qr.default)
def qr(a: Value, mode: str, *, out: list[TensorType]) -> tuple[Value, Value]:
    packed, weights = reflections.triangularize(a)
    width = out[1].shape[-2]
    q = _empty(out[0]) if mode == "r" else reflections.leading_q(packed, weights, width)
    return q, ir.slice_axis(upper_part(packed), -2, 0, width)


@widened(aten._linalg_eigh.default)
def eigh(a: Value, triangle: str, with_vectors: bool, *, out: list[TensorType]) -> list[Value]:
    if 0 in a.shape:
        return [_empty(result) for result in out]
    a, (rows, columns) = _flipped(a, triangle.upper() == "U"), grid(a)
    # LAPACK reads one triangle, and solves up to two rows directly, so that it cannot fail on those.
    is_iterated = ir.constant(a.shape[-1], DType.I64) > 2
    ir.require(~(ir.is_nan(a) & (rows >= columns) & is_iterated), "linalg.eigh: a matrix holds a NaN")
    ir.require(~(ir.is_inf(a) & (rows > columns) & is_iterated), "linalg.eigh: a matrix holds an infinity")
    values, vectors = jacobi.eigh(a)
    return [values, vectors if with_vectors else _empty(out[1])]


@widened(aten._linalg_svd.default)
def svd(a: Value, full: bool, with_vectors: bool, *, driver: Any, out: list[TensorType]) -> list[Value]:
    if 0 in a.shape:
        return [
            identity(result.shape, result.dtype) if with_vectors and result is not out[1] else _empty(result)
            for result in out
        ]
    ir.require(~ir.is_nan(a), "linalg.svd: a matrix holds a NaN")
    wide = a.shape[-2] < a.shape[-1]
    a = _flipped(a, wide)
    if not with_vectors:
        return [_empty(out[0]), *jacobi.svd(a, None), _empty(out[2])]
    values, left, right = jacobi.svd(a, a.shape[-2 if full else -1])
    return [right, values, _flipped(left)] if wide else [left, values, _flipped(right)]


@decomposition(aten.linalg_pinv.atol_rtol_tensor)
def pinv(a: torch.Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> torch.Tensor:
    if hermitian:
        values, left = torch.linalg.eigh(a)
        right = left.mH
    else:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
    if rtol is None:
        rtol = values.new_full((), torch.finfo(a.dtype).eps) * torch.sym_max(*a.shape[-2:])
        rtol = rtol if atol is None else torch.where(atol > 0, 0, rtol)
    limit = rtol.unsqueeze(-1) * values.abs().amax(-1, keepdim=True)
    limit = limit if atol is None else torch.maximum(limit, atol.unsqueeze(-1))
    return (right.mH * torch.where(values.abs() <= limit, 0, 1 / values).unsqueeze(-2)) @ left.mH


_TAYLOR_TERMS = 18


@widened(aten.linalg_matrix_exp.default)
def matrix_exp(a: Value) -> Value:
    """Halves each matrix until the series is exact to rounding, then squares the sum as often."""
    if a.shape[-1] == 1:
        return ir.exp(a)
    norm = ir.reduce_max(ir.reduce_sum(ir.abs_(a), -2, keepdims=True), -1, keepdims=True)
    reach = 1 if a.dtype is DType.F64 else 3
    halvings = ir.select((norm > reach) & (norm < math.inf), ir.ceil(ir.log(norm / reach) / math.log(2)), 0)
    small, one = a * ir.pow_(0.5, halvings), identity(a.shape, a.dtype)
    total = one
    for term in range(_TAYLOR_TERMS, 0, -1):
        total = one + (small if total is one else small @ total) / term
    total, _ = ir.while_loop(
        lambda _, left: ir.reduce_any(left > 0),
        lambda total, left: [ir.select(left > 0, total @ total, total), left - 1],
        [total, halvings],
    )
    return ir.select(norm < math.inf, total, math.nan)


@complex_rule(aten.linalg_eig.default, aten._linalg_eigvals.default)
def eig(_: Any) -> Any:
    raise ir.Inexpressible("eigenvalues are supported only for real symmetric matrices, with linalg.eigh")
