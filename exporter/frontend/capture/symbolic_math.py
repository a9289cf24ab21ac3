"""Python's, `math`'s and NumPy's functions for traced numbers. Plain arguments go to the function itself."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from exporter._support.attributes import replaced
from exporter.frontend import torch_private
from exporter.frontend.raising import require
from exporter.frontend.tensors import SYMBOLIC

from .paths.ranges import data_range

FUNCTIONS: dict[Any, Callable[..., Any]] = {range: data_range}

_PYTHON_TYPES = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _is_traced(value: object) -> bool:
    if type(value) in (list, tuple, torch.Size):
        return any(map(_is_traced, value))  # type: ignore[call-overload]
    return isinstance(value, SYMBOLIC) or (isinstance(value, Tensor) and torch_private.is_functional(value))


def _stands_for(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(stand_in: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = stand_in(*args) if not kwargs and _is_traced(args) else NotImplemented
            return function(*args, **kwargs) if result is NotImplemented else result

        FUNCTIONS[function] = call
        return stand_in

    return register


@_stands_for(len)
def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else NotImplemented


@_stands_for(isinstance)
def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or isinstance(_PYTHON_TYPES.get(type(value), value), kinds)


@_stands_for(float)
def _float(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = (value.long() if value.dtype is torch.bool else value).item()
    return torch.sym_float(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else float(value)


def _to_whole(
    rounding: Callable[[Any], Any], on_tensors: Callable[[Tensor], Tensor], value: Any, *digits: Any
) -> Any:
    if digits or not isinstance(value, (Tensor, torch.SymInt, torch.SymFloat)):
        return NotImplemented
    if isinstance(value, torch.SymFloat) and value.node.hint is None:
        value = torch.scalar_tensor(value, dtype=torch.float64)
    if isinstance(value, Tensor):
        if value.is_floating_point():
            require(value.abs() < math.inf, "an infinite number or NaN is converted to an integer")
            value = on_tensors(value)
        return value.long().item()
    if isinstance(value, torch.SymInt):
        return value
    if not torch_private.has_real_functions(value):
        return rounding(value)
    # A size must be a whole-number formula of the inputs' sizes, so this one fixes them.
    for symbol in sorted(value.node.expr.free_symbols, key=str):
        int(torch_private.number_of(value.node.shape_env, symbol, int))
    return rounding(value.node.hint)


def _round(value: Any) -> Any:
    """Ties go to the even number."""
    nearest = math.floor(value + 0.5)
    is_tie = 1 - (math.ceil(value + 0.5) - nearest)
    return nearest - is_tie * (nearest % 2)


for _function, _rounding, _on_tensors in (
    (int, math.trunc, torch.trunc),
    (math.trunc, math.trunc, torch.trunc),
    (math.floor, math.floor, torch.floor),
    (math.ceil, math.ceil, torch.ceil),
    (round, _round, torch.round),
):
    _stands_for(_function)(functools.partial(_to_whole, _rounding, _on_tensors))


def _extreme(is_largest: bool, *args: Any) -> Any:
    values = args[0] if len(args) == 1 else args
    if not isinstance(values, (list, tuple)):
        return NotImplemented
    if all(type(value) in (int, torch.SymInt) for value in values):
        return functools.reduce(torch.sym_max if is_largest else torch.sym_min, values)
    tensors = [value for value in values if isinstance(value, Tensor)]
    numbers = [value for value in values if type(value) in (int, float, torch.SymInt, torch.SymFloat)]
    is_float = all(
        not each.dim() and each.is_floating_point() and each.dtype is tensors[0].dtype for each in tensors
    )
    if len(tensors) + len(numbers) < len(values) or not is_float:
        return NotImplemented
    if not tensors and all(type(each) in (int, float) or each.node.hint is not None for each in numbers):
        return functools.reduce(torch.sym_max if is_largest else torch.sym_min, map(_float, values))
    dtype = tensors[0].dtype if tensors else torch.float64
    best, *rest = (
        each if isinstance(each, Tensor) else torch.scalar_tensor(each, dtype=dtype) for each in values
    )
    for other in rest:  # As in Python, a NaN neither wins nor loses.
        best = torch.where(other > best if is_largest else other < best, other, best)
    return best if tensors else best.item()


_stands_for(max)(functools.partial(_extreme, True))
_stands_for(min)(functools.partial(_extreme, False))
_stands_for(divmod)(lambda top, bottom: (top // bottom, top % bottom))
_stands_for(math.pow)(lambda base, exponent: _float(base) ** _float(exponent))
_stands_for(math.fabs)(lambda value: abs(_float(value)))

# The arguments that each function accepts.
_DOMAINS: dict[str, Callable[[Any], Any]] = {
    "sqrt": lambda x: x >= 0,
    **dict.fromkeys(("log", "log2"), lambda x: x > 0),
    **dict.fromkeys(("exp", "sin", "cos", "tan", "tanh"), lambda x: True),
}


def _real_function(name: str, value: Any, *base: Any) -> Any:
    if base:
        return _real_function(name, value) / _real_function(name, *base)
    if name == "sqrt" and isinstance(value, torch.SymInt) and value.node.hint is not None:
        root = sympy.sqrt(sympy.factor(value.node.expr))
        if root.is_integer and not root.has(sympy.Abs):
            return torch.sym_float(torch_private.number_of(value.node.shape_env, root, int))
    if type(value := _float(value)) is float:
        return getattr(math, name)(value)
    if value.node.hint is None:
        accepted = torch.scalar_tensor(value, dtype=torch.float64)
        require(
            _DOMAINS[name](accepted) | accepted.isnan(), f"the argument of math.{name} is out of its domain"
        )
    else:
        require(_DOMAINS[name](value), f"the argument of math.{name} is out of its domain")
    return torch_private.real_function(name, value)


for _name in _DOMAINS:
    _stands_for(getattr(math, _name))(functools.partial(_real_function, _name))
_stands_for(math.log10)(lambda value: _real_function("log", value, 10))


class _Module(types.ModuleType):
    """A module whose functions go through `wrap`."""

    def __init__(self, module: types.ModuleType, wrap: Callable[[Any], Any]) -> None:
        super().__init__(module.__name__)
        self._module, self._wrap = module, wrap

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return self._wrap(value) if callable(value) and not isinstance(value, type) else value


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[getattr(math, name)] for name in (*_DOMAINS, "log10")},
    **{
        name: functools.partial(lambda f, x: _float(f(x)), FUNCTIONS[getattr(math, name)])
        for name in ("floor", "ceil")
    },
    **dict.fromkeys(("max", "maximum"), FUNCTIONS[max]),
    **dict.fromkeys(("min", "minimum"), FUNCTIONS[min]),
    "prod": math.prod,
    "sum": sum,
}


def _holds(value: object, kinds: Any) -> bool:
    return (
        any(_holds(item, kinds) for item in value)
        if isinstance(value, (list, tuple))
        else isinstance(value, kinds)
    )


class _NumPyFunction:
    """An array that depends on a size is a tensor, behind PyTorch's own imitation of NumPy."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, given = getattr(self._function, "__name__", ""), (*args, *kwargs.values())
        imitation = torch_private.numpy_imitation()
        if _holds(given, SYMBOLIC) and not _holds(given, (np.ndarray, imitation.ndarray)):
            is_one_list = len(args) == 1 and isinstance(args[0], (list, tuple))
            if name in _ON_NUMBERS and not kwargs and is_one_list == (name in ("max", "min", "prod", "sum")):
                return _ON_NUMBERS[name](*args)
            if name == "arange" and all(isinstance(arg, (int, torch.SymInt)) for arg in args):
                return imitation.asarray(torch.arange(*args), **kwargs)
        if _holds(given, (*SYMBOLIC, imitation.ndarray)) and hasattr(imitation, name):
            return getattr(imitation, name)(*args, **kwargs)
        return self._function(*args, **kwargs)


MATH = _Module(math, lambda function: FUNCTIONS.get(function, function))
NUMPY = _Module(np, _NumPyFunction)


def tracing_numpy() -> contextlib.AbstractContextManager[object]:
    """Inside, the imitation's arrays take over any arithmetic with NumPy's own."""
    return replaced(torch_private.numpy_imitation().ndarray, "__array_ufunc__", None)
