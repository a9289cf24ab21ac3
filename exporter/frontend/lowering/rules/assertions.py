"""The operators that exist only to raise an error."""

from __future__ import annotations

from exporter import ir
from exporter.frontend.lowering.pairs import Complex
from exporter.frontend.lowering.registry import aten, complex_rule, rule
from exporter.ir import DType, Value

_FAILED = "an assertion fails"


@rule(aten._assert_async, aten._assert_scalar)
def assertion(condition: ir.Operand, message: str = _FAILED) -> None:
    ir.require(ir.as_value(condition, DType.BOOL), message or _FAILED)


@complex_rule(aten._assert_async)
def complex_assertion(condition: Complex, message: str = _FAILED) -> None:
    assertion(ir.ne(condition.real, 0) | ir.ne(condition.imag, 0), message)


@rule(aten._linalg_check_errors)
def factorization_succeeded(status: Value, function: str, *, is_matrix: bool = True) -> None:
    problem = "is not positive definite" if "cholesky" in function else "is singular"
    ir.require(ir.eq(status, 0), f"{function}: a matrix {problem}")
