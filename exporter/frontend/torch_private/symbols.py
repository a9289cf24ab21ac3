"""The private parts of PyTorch's symbolic numbers."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.symbol import SymT, symbol_is_type

from exporter._support.attributes import replaced

DATA_DEPENDENT_ERRORS = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


MOST_CACHED_CALLS = 10_000  # About 25 MB.


SYMBOLIC_NUMBER_FILES = (torch.__file__, sym_node.__file__, __file__)


class WatchedShapeEnv(ShapeEnv):
    """Tells its listeners what tracing finds out about symbols, and asks them what it cannot find out."""

    # A symbol equals something else.
    on_replacement: Callable[[Any, Any], None] | None = None
    # A number's value was asked for, and has become a guard.
    on_guard: Callable[[Any], None] | None = None
    # A number's value was asked for, and depends on data. The listener may give a value.
    on_unknown: Callable[[Any], Any] | None = None
    # A condition is taken to hold, as by `torch._check`.
    on_assumption: Callable[[Any], None] | None = None
    # If set, collects the conditions that PyTorch has a general way for, in place of guarding on them.
    omitted_guards: dict[Any, None] | None = None

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        general = kwargs.get("fallback_value")
        if self.omitted_guards is not None and general is not None and sym_node.hint == general:
            self.omitted_guards[sym_node.expr] = None
            return sympy.sympify(general)
        if general is False and sym_node.hint is True and _only_picks_a_layout():
            return sympy.true
        guards = len(self.guards)
        try:
            result = super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            failure = error
        else:
            if self.on_guard and len(self.guards) > guards:
                self.on_guard(sym_node)
            return result
        if self.on_unknown is None or (result := self.on_unknown(sym_node)) is None:
            raise failure
        return result

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:
        if self.on_assumption and self._maybe_evaluate_static(orig_expr) is None:
            self.on_assumption(orig_expr)
        return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)

    def _set_replacement(self, symbol: Any, value: Any, reason: str) -> None:
        if self.on_replacement:
            self.on_replacement(symbol, value)
        super()._set_replacement(symbol, value, reason)


def _only_picks_a_layout() -> bool:
    """Whether "yes" is safe at any size: PyTorch verifies an order of strides, and expanding is harmless."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename in (sym_node.__file__, symbolic_shapes.__file__):
        frame = frame.f_back
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in (
        ("torch._prims_common", "__lt__"),
        ("torch._refs", "should_expand"),
    )


_SHAPE_ENVS: weakref.WeakSet[ShapeEnv] = weakref.WeakSet()


def _limit_global_caches() -> None:
    """PyTorch keeps a part of every trace for good, which adds up in a process that exports all night."""
    if len(FakeTensorMode.cache) > MOST_CACHED_CALLS:
        FakeTensorMode.cache_clear()
        for shape_env in _SHAPE_ENVS:  # Some gradients leave theirs in a cycle through C++.
            shape_env.fake_tensor_cache.clear()
        for cached in (*vars(ShapeEnv).values(), *vars(symbolic_shapes).values()):
            if hasattr(cached, "cache_clear") and not isinstance(cached, type):
                cached.cache_clear()


def new_fake_mode() -> Any:
    _limit_global_caches()
    shape_env = WatchedShapeEnv()
    _SHAPE_ENVS.add(shape_env)
    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


def new_size_symbol(shape_env: Any, name: str, example: int) -> Any:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def new_data_size(shape_env: Any) -> Any:
    with shape_env.ignore_fresh_unbacked_symbols():
        size = shape_env.create_unbacked_symint()
    symbolic_shapes.constrain_range(size, min=0)
    return size


def custom_sizes_from_zero() -> contextlib.AbstractContextManager[object]:
    """A custom operator's result may have 0 or 1 rows. The older way to declare its size starts at 2."""
    return replaced(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size)


def depends_on_data(symbol: sympy.Symbol) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def number_of(shape_env: Any, expr: Any, pytype: type) -> Any:
    """The symbolic number for an expression, or a plain one if the expression has no symbols."""
    if not expr.free_symbols:
        return pytype(expr)
    example = expr.xreplace(shape_env.backed_var_to_val)
    return wrap_node(SymNode(expr, shape_env, pytype, None if example.free_symbols else pytype(example)))


def expression_of(number: Any) -> Any:
    return sympy.sympify(number) if isinstance(number, (int, float)) else number.node.expr


def symbol_behind(number: Any) -> Any:
    """The result of `.item()` as an int or a float. PyTorch gives a bool as `symbol == 1`."""
    if not isinstance(number, torch.SymBool):
        return int(number) if isinstance(number, bool) else number
    (symbol,) = expression_as_made(number).free_symbols
    return number_of(number.node.shape_env, symbol, int)


def equals(number: Any, value: sympy.Basic) -> Any:
    if isinstance(number, torch.SymBool):
        return number if value else torch.sym_not(number)
    return number == number.node.pytype(value)


def real_function(name: str, number: torch.SymFloat) -> Any:
    """A function of `math`, of a symbolic float."""
    expr, hint = getattr(functions, f"OpaqueUnaryFn_{name}")(number.node.expr), number.node.hint
    return wrap_node(
        SymNode(expr, number.node.shape_env, float, None if hint is None else getattr(math, name)(hint))
    )


def has_real_functions(number: Any) -> bool:
    """Whether the number's expression holds more than sums, products and quotients."""
    names = (type(part).__name__ for part in sympy.preorder_traversal(number.node.expr))
    return any(name.startswith(("OpaqueUnaryFn", "FloatPow")) for name in names)


def without_asking_sizes() -> contextlib.AbstractContextManager[None]:
    """Inside, PyTorch takes its general way for a dynamic size as it does for one that depends on data."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)


def assume(condition: Any) -> None:
    torch._check(condition)


def expression_as_made(number: Any) -> Any:
    """Without what tracing has since found its symbols to equal."""
    return number.node._expr
