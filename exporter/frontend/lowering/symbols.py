"""PyTorch's symbolic numbers as IR sizes, as scalar values, and as guards."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import sympy

from exporter import ir
from exporter.frontend import torch_private
from exporter.frontend.capture.dynamic_sizes import DynamicSizes
from exporter.ir import sizes as ir_sizes
from exporter.passes.ranges import Ranges

_LARGEST_BOUND = 1 << 24

_SIZE_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ir.ceildiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": ir.smin,
    "Max": ir.smax,
}
_ROUNDINGS = {
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
}
_TRUE_DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
_DIVISIONS = (*_TRUE_DIVISIONS, "FloorDiv", "Mod", "PythonMod")
_POWERS = ("Pow", "PowByNatural", "FloatPow")
_JSON_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Mul", "FloorDiv", "Mod", "Min", "Max", "And", "Or", "Not")},
    **dict.fromkeys(_TRUE_DIVISIONS, "truediv"),
    **_ROUNDINGS,
    "CleanDiv": "floordiv",
    "PythonMod": "mod",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le"}
_VALUE_OPERATORS: dict[str, Callable[..., ir.Value]] = {
    "Add": ir.add,
    "Mul": ir.mul,
    "FloorDiv": ir.floor_divide,
    "CleanDiv": ir.floor_divide,
    "Mod": ir.modulo,
    "PythonMod": ir.modulo,
    "Min": ir.minimum,
    "Max": ir.maximum,
    "And": ir.and_,
    "Or": ir.or_,
    "Equality": ir.eq,
    "Unequality": ir.ne,
    "StrictLessThan": ir.lt,
    "LessThan": ir.le,
    "StrictGreaterThan": ir.gt,
    "GreaterThan": ir.ge,
}
_REAL_FUNCTIONS: dict[str, Callable[..., ir.Value]] = {
    **dict.fromkeys(_TRUE_DIVISIONS, ir.div),
    **dict.fromkeys(_POWERS, ir.pow_),
    **{
        f"OpaqueUnaryFn_{name}": getattr(ir, name)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")
    },
    "OpaqueUnaryFn_log2": lambda x: ir.log(x) / math.log(2),
    "ToFloat": lambda x: x,
    "TruncToInt": ir.trunc,
    "TruncToFloat": ir.trunc,
    "FloorToInt": ir.floor,
    "CeilToInt": ir.ceil,
    "RoundToInt": ir.round_,
    "Abs": ir.abs_,
}


def _kind(expr: Any) -> str:
    return type(expr).__name__


def _as_bound(end: ir.Size) -> ir.Size | None:
    """The end of a value's range, as for a count of true elements. A dtype's own limit is of no use."""
    example = ir_sizes.example(end)
    return ir.smax(end, 0) if example is not None and example < _LARGEST_BOUND else None


class Symbols:
    def __init__(
        self, dynamic: DynamicSizes, scope: ir.Scope | None = None, given: Mapping[str, ir.Size] | None = None
    ) -> None:
        """Where several traces share a scope, `given` has the size of each axis."""
        self.scope = scope or ir.Scope()
        self.dynamic = dynamic
        # The size for each of PyTorch's symbols, and the scalar for each one that `.item()` made.
        self.sizes: dict[Any, ir.Size] = {}
        self.scalars: dict[Any, ir.Value] = {}
        free = {axis.name: axis for axis in dynamic.free_axes()}
        for symbol, name in dynamic.names.items():
            if given is not None:
                self.sizes[symbol] = given[dynamic.symbol_names[symbol]]
            elif (axis := free.get(name)) and dynamic.shape_env.replace(symbol) == symbol:
                self.sizes[symbol] = axis.declared_in(self.scope)
        self._inputs = set(self.sizes)

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        """For nodes that may be lowered more than once, whose data-dependent symbols are new each time."""
        outer = self.sizes, self.scalars
        self.sizes, self.scalars = dict(self.sizes), dict(self.scalars)
        try:
            yield
        finally:
            self.sizes, self.scalars = outer

    def _names_of(self, number: Any) -> list[Any]:
        """The symbol that an operator made, and the one that tracing found it to equal, if they are new."""
        made = torch_private.expression_as_made(number)
        made = next(iter(made.free_symbols), made) if number.node.pytype is bool else made  # `symbol == 1`
        both = dict.fromkeys((made, self.dynamic.shape_env.replace(made)))
        known = (self.sizes, self.scalars, self.dynamic.names)
        return [symbol for symbol in both if symbol.is_Symbol and not any(symbol in table for table in known)]

    def define_size(self, number: Any, size: ir.Size) -> None:
        """A result's axis gives its size to PyTorch's symbol for it, if that has none yet."""
        for symbol in self._names_of(number):
            self.sizes[symbol] = size
            known = self.dynamic.shape_env.var_to_range[symbol]
            if known.lower > -(2**62):
                ir_sizes.assume("le", int(known.lower), size)
            if known.upper < 2**62:
                ir_sizes.assume("le", size, int(known.upper))

    def _upper_bound(self, symbol: sympy.Symbol) -> ir.Size:
        """The tightest limit that tracing put on a data-dependent symbol, as a size of the inputs."""
        shape_env = self.dynamic.shape_env
        upper = shape_env.var_to_range[symbol].upper
        limits: list[ir.Size] = [int(upper)] if upper < 2**62 else []
        for assertion in shape_env.deferred_runtime_asserts.get(symbol, ()):
            bound = assertion.expr.reversed if _kind(assertion.expr) == "GreaterThan" else assertion.expr
            if _kind(bound) == "LessThan" and bound.lhs == symbol and bound.rhs.free_symbols <= self._inputs:
                limits.append(self.of(bound.rhs))
        return functools.reduce(ir.smin, limits) if limits else int(ir.DType.I64.highest)

    def define_number(self, number: Any, value: ir.Value) -> None:
        """The result of `.item()`. An integer of unknown sign is the difference of two sizes."""
        symbols = self._names_of(number)
        if symbols and number.node.pytype is int:
            size: ir.Size
            least, most = Ranges()[value]
            if (low := self.dynamic.shape_env.var_to_range[symbols[0]].lower) < 0:
                size = ir.size_from(ir.maximum(value, 0), _as_bound(most))
                if not ir_sizes.at_most(0, least):
                    size -= ir.size_from(ir.maximum(-value, 0), _as_bound(-least))
            else:  # The size stays in its range even when the call fails, so every later shape is valid.
                message = "this number is out of range for the size that it is used as"
                size = ir.size_from(
                    ir.in_range(value, int(low), self._upper_bound(symbols[0]), message), _as_bound(most)
                )
            self.define_size(number, size)
        self.scalars.update(dict.fromkeys(symbols, value))

    def known(self) -> set[sympy.Expr]:
        """PyTorch's symbols that have a size or a value by now."""
        return {*self.sizes, *self.scalars}

    def depends_on_data(self, number: Any) -> bool:
        return not isinstance(number, int) and not number.node.expr.free_symbols <= self._inputs

    def size(self, number: Any) -> ir.Size:
        return number if isinstance(number, int) else self.of(number.node.expr)

    def of(self, expr: Any) -> ir.Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self.sizes:
            self.sizes[expr] = self._new_size(expr)
        return self.sizes[expr]

    def _new_size(self, expr: Any) -> ir.Size:
        kind = _kind(expr)
        if kind in _SIZE_OPERATORS:
            return functools.reduce(_SIZE_OPERATORS[kind], map(self.of, expr.args))
        if kind in _POWERS and expr.args[1].is_Integer and expr.args[1] >= 0:
            return ir.product([self.of(expr.args[0])] * int(expr.args[1]))
        if kind == "Identity":
            return self.of(expr.args[0])
        if kind not in _ROUNDINGS:
            raise ir.Inexpressible(f"the size {expr} cannot be computed from the inputs' sizes")
        top, bottom = self._ratio(expr.args[0])
        upwards = _ROUNDINGS[kind] == "ceil" or (_ROUNDINGS[kind] == "trunc" and top < 0)
        size = ir.ceildiv(top, bottom) if upwards else top // bottom
        # PyTorch rounds a float. The whole-number form stands only where the two agree.
        self.scope.guard(["eq", ir_sizes.to_json(size), self.json(expr)])
        return size

    def _ratio(self, expr: Any) -> tuple[ir.Size, ir.Size]:
        kind = _kind(expr)
        if expr.is_Number:
            return Fraction(float(expr)).limit_denominator(1 << 16).as_integer_ratio()
        if kind == "ToFloat":
            return self._ratio(expr.args[0])
        if kind not in ("Add", "Mul", *_TRUE_DIVISIONS):
            return self.of(expr), 1
        top, bottom = self._ratio(expr.args[0])
        for a, b in map(self._ratio, expr.args[1:]):
            a, b = (b, a) if kind in _TRUE_DIVISIONS else (a, b)
            top, bottom = top * b + a * bottom if kind == "Add" else top * a, bottom * b
        return top, bottom

    def scalar(self, number: Any) -> Any:
        """A symbolic number that is used as an operand: a size if it is one, or else a value of rank 0."""
        expr = number.node.expr
        if not expr.free_symbols:
            return number.node.pytype(expr)
        if number.node.pytype is int and expr.free_symbols <= self.sizes.keys() - self.scalars.keys():
            with contextlib.suppress(ir.Inexpressible):
                return self.of(expr)
        dtype = {int: ir.DType.I64, float: ir.DType.F64, bool: ir.DType.BOOL}[number.node.pytype]
        return ir.convert(self.value(expr), dtype)

    def value(self, expr: Any) -> ir.Value:
        kind = _kind(expr)
        if expr in self.scalars:
            return self.scalars[expr]
        if expr in self.sizes or expr.is_Integer:
            return ir.constant(self.of(expr), ir.DType.I64)
        if expr.is_Number:
            return ir.constant(float(expr), ir.DType.F64)
        operands = [self.value(operand) for operand in expr.args]
        if kind in _DIVISIONS and not expr.args[1].free_symbols <= self._inputs:
            ir.require(ir.ne(operands[1], 0), "a Python number is divided by zero")
        if kind == "Not":
            return ~operands[0]
        if kind in _REAL_FUNCTIONS or any(operand.dtype.is_float for operand in operands):
            operands = [ir.convert(operand, ir.DType.F64) for operand in operands]
        if kind in _REAL_FUNCTIONS:
            result = _REAL_FUNCTIONS[kind](*operands)
            return ir.convert(result, ir.DType.I64) if expr.is_integer else result
        if kind not in _VALUE_OPERATORS:
            raise ir.Inexpressible(f"the scalar expression {expr} cannot be lowered")
        return functools.reduce(_VALUE_OPERATORS[kind], operands)

    def json(self, expr: Any) -> Any:
        kind = _kind(expr)
        if expr.is_Symbol or kind in ("CeilDiv", "PowByNatural"):
            return ir_sizes.to_json(self.of(expr))
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr in (sympy.true, sympy.false):
            return int(bool(expr))
        if kind in ("ToFloat", "Identity"):
            return self.json(expr.args[0])
        if kind in ("StrictGreaterThan", "GreaterThan"):
            return self.json(expr.reversed)
        if kind in _POWERS and expr.args[1].is_Integer and expr.args[1] > 0:
            return ["mul", *[self.json(expr.args[0])] * int(expr.args[1])]
        if kind not in _JSON_OPERATORS:
            raise ir.Inexpressible(f"the trace has a guard on {expr}, which a manifest cannot state")
        return [_JSON_OPERATORS[kind], *map(self.json, expr.args)]

    def adopt_guards(self) -> None:
        """Add what PyTorch assumed about the sizes, while tracing and while decomposing."""
        shape_env = self.dynamic.shape_env
        for guard in shape_env.guards:
            self.adopt(shape_env.replace(guard.expr))
        for symbol in self._inputs:  # The symbols that a decomposition fixed.
            self.adopt(sympy.Eq(symbol, shape_env.replace(symbol)))
        self.adopt_assumptions()

    def adopt_assumptions(self) -> None:
        shape_env = self.dynamic.shape_env
        for group in shape_env.deferred_runtime_asserts.values():
            for assertion in group:
                self._assume(assertion.expr)
        for symbol in [known for known in self.sizes if known.is_Symbol and known not in self._inputs]:
            self._assume(sympy.Eq(symbol, shape_env.replace(symbol)))

    def _assume(self, condition: Any) -> None:
        """Adopts a run-time check of PyTorch's. The IR makes its own assumptions where it needs more."""
        if condition.is_Relational and condition.free_symbols <= self.sizes.keys():
            condition = condition if condition.rel_op in _COMPARISONS else condition.reversed
            with contextlib.suppress(ir.Inexpressible):
                ir_sizes.assume(_COMPARISONS[condition.rel_op], *map(self.of, condition.args))

    def adopt(self, condition: Any) -> None:
        if (guard := self.stated(condition)) is not None:
            self.scope.guard(guard)

    def stated(self, condition: Any) -> ir_sizes.Guard | None:
        """None for a condition that the ranges settle, or that is not about the inputs' sizes."""
        if condition is sympy.true or not condition.free_symbols <= self._inputs:
            return None
        if condition.is_Relational and all(side.is_Symbol or side.is_Integer for side in condition.args):
            low, high = ir_sizes.bounds(self.of(condition.lhs) - self.of(condition.rhs))
            if {">=": low >= 0, ">": low > 0, "<=": high <= 0, "<": high < 0}.get(condition.rel_op):
                return None
        return self.json(condition)

    def indicator(self, condition: Any) -> ir.Size:
        """A size that is 1 where the condition holds, and 0 elsewhere."""
        if not condition.is_Relational:
            parts = [self.indicator(part) for part in condition.args]
            joined = {"And": ir.smin, "Or": ir.smax}.get(_kind(condition))
            return functools.reduce(joined, parts) if joined else 1 - parts[0]
        (left, below_left), (right, below_right) = map(self._ratio, condition.args)
        gap = (left * below_right - right * below_left) * (1 if below_left * below_right > 0 else -1)
        above, below = (ir.smin(ir.smax(side, 0), 1) for side in (gap, -gap))
        ways = {">": above, "<": below, "!=": above + below, "<=": 1 - above, ">=": 1 - below}
        return ways.get(condition.rel_op, 1 - above - below)
