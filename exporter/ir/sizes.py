"""Sizes: integers, or symbolic expressions over the sizes of the inputs.

`a == b` asks whether two sizes are provably equal, so it is safe for choosing a shortcut.
`<`, `<=`, `>`, `>=`, `bool()` and `require_equal` follow the example's sizes and record a guard when the
ranges do not settle the question. `smin` and `smax` never guard.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import sympy

from .errors import Inexpressible, IRError

# Opaque to sympy, whose own floor, Min and Max simplify slowly and over the reals.
_FLOORDIV, _MIN, _MAX = sympy.Function("floordiv"), sympy.Function("min"), sympy.Function("max")
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}


# A size as JSON: an integer, a symbol's name, or `[operator, *operands]`. Its readers take it apart by cases.
Term: TypeAlias = Any
# A condition on sizes as JSON: `[comparison, left, right]`, or "not", "and" or "or" of conditions.
Guard: TypeAlias = list[Term]
# The value of a node's attribute. Its type depends on the operation and on the attribute's name.
Attribute: TypeAlias = Any
Domain = TypeVar("Domain")


@dataclass
class Symbol:
    """A named size. A symbol without an example value depends on data, and a node defines it."""

    name: str
    low: int
    high: Size | None
    example: int | None


@dataclass
class Scope:
    """The symbols of one graph and the guards, as JSON expressions, that the graph relies on."""

    symbols: dict[str, Symbol] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    # Guards on sizes that depend on data, which can be checked only after a run.
    assumptions: list[tuple[str, Size, Size]] = field(default_factory=list)
    _is_frozen: bool = False

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside, a new guard or assumption is an error, since the manifest would lack it."""
        before, self._is_frozen = self._is_frozen, True
        try:
            yield
        finally:
            self._is_frozen = before

    def require_unfrozen(self, condition: object) -> None:
        if self._is_frozen:
            raise IRError(
                f"the guard {condition} was added after the guards were frozen; "
                "compare dynamic sizes in `supports`, `rewrite` or a pass, not in `emit`"
            )

    def declare(
        self, name: str, *, example: int | None = None, low: int = 1, high: Size | None = None
    ) -> SymSize:
        self.symbols[name] = Symbol(name, low, high, example)
        return self[name]

    def declare_unknown(self, high: Size | None = None) -> SymSize:
        """A new size that depends on data."""
        names = (f"u{number}" for number in itertools.count(len(self.unknown_symbols())))
        return self.declare(next(name for name in names if name not in self.symbols), low=0, high=high)

    def unknown_symbols(self) -> set[str]:
        return {name for name, symbol in self.symbols.items() if symbol.example is None}

    def assumed_symbols(self) -> set[str]:
        return {name for _, *sides in self.assumptions for side in sides for name in symbols_of(side)}

    def __getitem__(self, name: str) -> SymSize:
        return SymSize(sympy.Symbol(name, integer=True), self)

    def guard(self, condition: Guard) -> None:
        if condition not in self.guards:
            self.require_unfrozen(condition)
            self.guards.append(condition)


class SymSize:
    """A symbolic size, kept as an expanded polynomial so that equal sizes usually look equal."""

    __slots__ = ("expr", "scope")

    def __init__(self, expr: sympy.Expr, scope: Scope) -> None:
        self.expr = expr
        self.scope = scope

    def _with(self, other: object, combine: Callable[[sympy.Expr, sympy.Expr], sympy.Expr]) -> Size:
        if not isinstance(other, (int, SymSize)):
            return NotImplemented
        return _wrap(combine(self.expr, _expr(other)), self.scope)

    def __add__(self, other: Size) -> Size:
        return self._with(other, operator.add)

    def __sub__(self, other: Size) -> Size:
        return self._with(other, operator.sub)

    def __rsub__(self, other: Size) -> Size:
        return self._with(other, lambda a, b: b - a)

    def __mul__(self, other: Size) -> Size:
        return self._with(other, lambda a, b: sympy.expand(a * b))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other, self.scope)

    def __rfloordiv__(self, other: int) -> Size:
        return _floordiv(other, self, self.scope)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymSize) and bool(self.expr == other.expr)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __lt__(self, other: Size) -> bool:
        return decide("lt", self, other)

    def __le__(self, other: Size) -> bool:
        return decide("le", self, other)

    def __gt__(self, other: Size) -> bool:
        return decide("lt", other, self)

    def __ge__(self, other: Size) -> bool:
        return decide("le", other, self)

    def __bool__(self) -> bool:
        return decide("ne", self, 0)

    def __index__(self) -> int:
        raise Inexpressible(f"a static size is needed here, but {self} is dynamic")

    def __repr__(self) -> str:
        return str(self.expr).replace(" ", "")


Size: TypeAlias = int | SymSize
Shape: TypeAlias = tuple[Size, ...]


class _Abbreviation(sympy.Dummy):
    """Stands for a long expression, which arithmetic and bounds then need not look into."""

    meaning: sympy.Expr
    limits: tuple[float, float]


def abbreviated(size: Size, name: str, low: float, high: float = math.inf) -> Size:
    """The same size as one term, which the caller knows to lie within these limits."""
    if not isinstance(size, SymSize):
        return size
    term = _Abbreviation(name, integer=True)
    term.meaning, term.limits = size.expr, (low, high)
    return SymSize(term, size.scope)


def _expr(size: Size) -> sympy.Expr:
    return size.expr if isinstance(size, SymSize) else sympy.Integer(size)


def _wrap(expr: sympy.Expr, scope: Scope) -> Size:
    return int(expr) if expr.is_Integer else SymSize(expr, scope)


def _floordiv(top: Size, bottom: Size, scope: Scope) -> Size:
    """Terms that the divisor divides exactly are moved out of the division."""
    whole = rest = sympy.Integer(0)
    divisor = _expr(bottom)
    for term in sympy.Add.make_args(_expr(top)):
        quotient = term // divisor if term.is_Integer and divisor.is_Integer else term / divisor
        if sympy.denom(quotient) == 1:
            whole += quotient
            rest += sympy.expand(term - quotient * divisor)
        else:
            rest += term
    if divisor.is_Add and sympy.denom(exact := sympy.cancel(_expr(top) / divisor)) == 1:
        return _wrap(sympy.expand(exact), scope)
    if rest == 0:
        return _wrap(whole, scope)
    inner = next((term for term in sympy.Add.make_args(rest) if term.func == _FLOORDIV), None)
    if inner is not None and all(number.is_Integer and number > 0 for number in (divisor, inner.args[1])):
        # (a + b // c) // d is (a * c + b) // (c * d), which keeps chains of strides short.
        merged = _wrap(sympy.expand((rest - inner) * inner.args[1] + inner.args[0]), scope)
        return _wrap(whole, scope) + merged // int(divisor * inner.args[1])
    low, high = _bounds(_FLOORDIV(rest, divisor), scope)
    return _wrap(whole + (int(low) if low == high else _FLOORDIV(rest, divisor)), scope)


def _bounds(expr: sympy.Expr, scope: Scope) -> tuple[float, float]:
    if expr.is_Integer:
        return int(expr), int(expr)
    if isinstance(expr, _Abbreviation):
        return expr.limits
    if expr.is_Symbol:
        symbol = scope.symbols[expr.name]
        return symbol.low, math.inf if symbol.high is None else bounds(symbol.high)[1]
    parts = [_bounds(part, scope) for part in _operands(expr)]
    lows, highs = zip(*parts, strict=True)
    if expr.is_Add:
        return sum(lows), sum(highs)
    if expr.is_Mul or expr.is_Pow:
        return functools.reduce(_product_bounds, parts)
    if expr.func != _FLOORDIV:
        return (min(lows), min(highs)) if expr.func == _MIN else (max(lows), max(highs))
    if lows[1] <= 0:
        return -math.inf, math.inf
    corners = [a if math.isinf(a) else a // b for a in parts[0] for b in parts[1]]
    return min(corners), max(corners)


def _product_bounds(left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _operands(expr: sympy.Expr) -> tuple[sympy.Expr, ...]:
    return (expr.base,) * int(expr.exp) if expr.is_Pow else tuple(expr.args)


def bounds(size: Size) -> tuple[float, float]:
    """A range that holds every value of the size."""
    return _bounds(size.expr, size.scope) if isinstance(size, SymSize) else (size, size)


def has_extremes(size: Size) -> bool:
    """Whether the size's expression holds a minimum or a maximum."""
    return isinstance(size, SymSize) and bool(size.expr.has(_MIN, _MAX))


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` follows from the symbols' ranges. This never records a guard."""
    gap = left - right
    if isinstance(gap, int):
        return gap <= 0
    low, high = bounds(gap)
    if high <= 0 or low > 0:
        return high <= 0
    for term in sympy.Add.make_args(gap.expr):
        factor, extreme = term.as_coeff_Mul()
        if extreme.func in (_MIN, _MAX):
            cases = (_wrap(gap.expr - term + factor * operand, gap.scope) for operand in extreme.args)
            return (any if (extreme.func == _MIN) == (factor > 0) else all)(
                at_most(case, 0) for case in cases
            )
    return False


def restrict(excess: Size) -> None:
    """Admit only the calls in which `excess <= 0`: by a symbol's upper limit if that says it, or a guard."""
    if isinstance(excess, int) or at_most(excess, 0):
        return
    offset, term = excess.expr.as_coeff_Add()
    factor, rest = term.as_coeff_Mul()
    if type(rest) is sympy.Symbol and factor > 0:
        excess.scope.symbols[rest.name].high = int(-offset) // int(factor)
    else:
        excess.scope.guard(["le", _to_json(term), int(-offset)])


def to_json(size: Size) -> Term:
    """The operators are add, mul, floordiv, min and max."""
    return _to_json(size.expr) if isinstance(size, SymSize) else size


@functools.lru_cache(maxsize=4096)
def _to_json(expr: sympy.Expr) -> Term:
    if expr.is_Integer:
        return int(expr)
    if isinstance(expr, _Abbreviation):
        return _to_json(expr.meaning)
    if expr.is_Symbol:
        return expr.name
    name = "add" if expr.is_Add else "mul" if expr.is_Mul or expr.is_Pow else expr.func.__name__
    return [name, *map(_to_json, _operands(expr))]


def fold(
    size: Size, leaf: Callable[[Term], Domain], operators: Mapping[str, Callable[[Domain, Domain], Domain]]
) -> Domain:
    """Compute a size in another domain: `leaf` takes an integer or a symbol's name."""

    def visit(term: Term) -> Domain:
        if isinstance(term, list):
            return functools.reduce(operators[term[0]], map(visit, term[1:]))
        return leaf(term)

    return visit(to_json(size))


def substitute(size: Size, values: Mapping[str, Size]) -> Any:
    """The size with some or all of its symbols replaced."""
    if not isinstance(size, SymSize):
        return size

    def leaf(term: Term) -> Size:
        if isinstance(term, int):
            return term
        return values[term] if term in values else size.scope[term]

    operators = {"add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv}
    return fold(size, leaf, {**operators, "min": smin, "max": smax})


def symbols_of(size: Size) -> set[str]:
    return set(_names(size.expr)) if isinstance(size, SymSize) else set()


def _names(expr: sympy.Expr) -> Iterator[str]:
    for symbol in expr.free_symbols:
        yield from _names(symbol.meaning) if isinstance(symbol, _Abbreviation) else [symbol.name]


def example(size: Size) -> int | None:
    """The size on the example inputs, or None when it depends on data."""
    if not isinstance(size, SymSize):
        return size
    known = {
        name: symbol.example for name, symbol in size.scope.symbols.items() if symbol.example is not None
    }
    value = substitute(size, known)
    return value if isinstance(value, int) else None


def decide(comparison: str, left: Size, right: Size) -> bool:
    """Answer lt, le, eq or ne, with a guard unless the ranges settle it."""
    compare = _COMPARISONS[comparison]
    gap = left - right
    low, high = bounds(gap)
    answers = {compare(value, 0) for value in (low, high, min(max(0, low), high))}
    if len(answers) == 1:
        return answers.pop()
    assert isinstance(gap, SymSize)
    seen = example(gap)
    if seen is None:
        raise Inexpressible(f"the data-dependent sizes {left} and {right} cannot be compared at export time")
    condition = [comparison, to_json(left), to_json(right)]
    gap.scope.guard(condition if compare(seen, 0) else ["not", condition])
    return bool(compare(seen, 0))


def require_equal(left: Size, right: Size) -> None:
    """Insist that two sizes agree, guarding where that cannot be proved."""
    if left == right:
        return
    if example(left - right) is None:
        assume("eq", left, right)
    elif not decide("eq", left, right):
        raise IRError(f"sizes {left} and {right} differ")


def assume(comparison: str, left: Size, right: Size) -> None:
    """Rely on a comparison of sizes that depend on data. A limit on one symbol narrows its range."""
    gap = left - right
    low, high = bounds(gap)
    if not isinstance(gap, SymSize) or all(
        _COMPARISONS[comparison](value, 0) for value in (low, high, min(max(0, low), high))
    ):
        return
    scope = gap.scope
    if (comparison, left, right) not in scope.assumptions:
        scope.require_unfrozen([comparison, left, right])
        scope.assumptions.append((comparison, left, right))
    if comparison in ("lt", "le"):
        margin = int(comparison == "lt")
        if (symbol := scope.symbols.get(str(left))) and symbol.example is None and example(right) is not None:
            symbol.high = right - margin if symbol.high is None else smin(symbol.high, right - margin)
        if (symbol := scope.symbols.get(str(right))) and symbol.example is None and isinstance(left, int):
            symbol.low = max(symbol.low, left + margin)


def _extreme(left: Size, right: Size, smaller: bool) -> Size:
    gap = left - right
    low, high = bounds(gap)
    if high <= 0 or low >= 0:
        return left if (high <= 0) == smaller else right
    assert isinstance(gap, SymSize)
    operands = sorted((_expr(left), _expr(right)), key=sympy.default_sort_key)
    return SymSize((_MIN if smaller else _MAX)(*operands), gap.scope)


def smin(left: Size, right: Size) -> Size:
    return _extreme(left, right, smaller=True)


def smax(left: Size, right: Size) -> Size:
    return _extreme(left, right, smaller=False)


def ceildiv(top: Size, bottom: Size) -> Size:
    return (top + bottom - 1) // bottom


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, SymSize) for size in sizes)


def map_sizes(item: Attribute, change: Callable[[SymSize], object]) -> Attribute:
    """Apply `change` to each symbolic size in an attribute, which may be nested tuples."""
    if isinstance(item, tuple):
        return tuple(map_sizes(part, change) for part in item)
    return change(item) if isinstance(item, SymSize) else item
