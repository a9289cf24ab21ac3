"""Stand-ins for Python values that change at every call, which tell whether the model ever reads them.

Arithmetic on a stand-in gives another, so `self.calls += 1` is no read, and `if self.calls > 3` is one.
"""

from __future__ import annotations

import contextlib
import copy
import linecache
import logging
import math
import operator
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from exporter.frontend import torch_private
from exporter.frontend.reach import is_library
from exporter.frontend.snapshot import SHARED_GENERATORS, Proxy
from exporter.frontend.stores import GENERATORS, kind_of
from exporter.ir import Origin

from .origins import locate

_WRITES = ("append", "appendleft", "extend", "extendleft", "add", "update", "clear", "insert", "fill")
_DRAWS = (
    "random", "uniform", "randint", "randrange", "gauss", "normal", "rand", "randn", "integers", "choice",
)  # fmt: skip
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_READS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "index", "contains")},
    **{read.__name__: read for read in (bool, int, float, complex, len, iter, reversed, hash, round, divmod)},
    **{read.__name__: read for read in (math.floor, math.ceil, math.trunc)},
    "array": lambda value, *args, **kwargs: np.array(value, *args, **kwargs),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "reduce_ex": lambda value, protocol: value.__reduce_ex__(protocol),
}
_REPORTING_LINE = re.compile(r"\s*(print|[\w.]*log\w*\.(debug|info|warning|error))\(", re.IGNORECASE)


def model_line() -> Origin:
    return locate(traceback.walk_stack(sys._getframe()), {})


class Reads:
    """Where each watched place was first read in one trace."""

    def __init__(self, unknown_number: Callable[[Any], Any]) -> None:
        self.in_python: dict[Hashable, Origin] = {}
        # A number that torch gets is symbolic, so the graph shows whether a result depends on it.
        self.by_torch: dict[Hashable, Origin] = {}
        self.unknown_number = unknown_number


class Watched(Proxy):
    """Never changes the value that it stands for."""

    __slots__ = ("_reads", "_sources")
    _reads: Reads
    _sources: frozenset[Hashable]

    def __init__(self, value: Any, sources: frozenset[Hashable], reads: Reads) -> None:
        for name, field in (("_value", value), ("_sources", sources), ("_reads", reads)):
            object.__setattr__(self, name, field)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _read(self) -> Any:
        for source in self._sources - self._reads.in_python.keys():
            self._reads.in_python[source] = model_line()
        return self._value

    def _for_torch(self) -> Any:
        if type(self._value) not in (int, float):
            return self._read()
        for source in self._sources - self._reads.by_torch.keys():
            self._reads.by_torch[source] = model_line()
        return self._reads.unknown_number(self._value)

    def _derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        if any(issubclass(type(operand), torch.Tensor) for operand in operands):
            return self.__torch_function__(function, (), operands)
        sources = (operand._sources for operand in operands if type(operand) is Watched)
        values = [operand._value if type(operand) is Watched else operand for operand in operands]
        result = function(*values)
        kind: type = type(result)
        if kind_of(kind) and kind is type(self._value):
            result = self._value  # The contents of a watched container do not matter.
        return Watched(result, self._sources.union(*sources), self._reads)

    def _as_text(self, show: Callable[..., str], *args: str) -> str:
        frame = sys._getframe(2)
        file = frame.f_code.co_filename
        is_reported = file == logging.__file__ or _REPORTING_LINE.match(
            linecache.getline(file, frame.f_lineno)
        )
        return show(self._value if is_reported else self._read(), *args)

    def __str__(self) -> str:
        return self._as_text(str)

    def __repr__(self) -> str:
        return self._as_text(repr)

    def __format__(self, spec: str) -> str:
        return self._as_text(format, spec)

    def __neg__(self) -> Any:
        return self._derived(operator.neg, self)

    def __abs__(self) -> Any:
        return self._derived(abs, self)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and type(self._value) is list:
            return self._derived(operator.getitem, self, key)
        if type(self._value) is np.ndarray and np.isscalar(self._value[key]):
            return self._derived(operator.getitem, self, key)
        return self._read()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not is_library(type(self._value)):
            self._read()

    def __delitem__(self, key: Any) -> None:
        if type(key) is not slice:  # A missing key would raise.
            self._read()

    def __getattr__(self, name: str) -> Any:
        if is_library(type(self._value)) and hasattr(self._value, name):
            if isinstance(self._value, GENERATORS) and name in _DRAWS:
                draw = getattr(copy.deepcopy(self._value), name)
                return lambda *args, **kwargs: Watched(draw(*args, **kwargs), self._sources, self._reads)
            if name in _WRITES:
                return _consume
        return getattr(self._value if name.startswith("__") else self._read(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.pytree.tree_map(
            lambda item: item._for_torch() if type(item) is Watched else item,
            (args, kwargs or {}),
            is_leaf=lambda item: type(item) is Watched,
        )
        return func(*args, **kwargs)


def _consume(*args: Any, **kwargs: Any) -> None:
    """A write may be given a generator, whose body is the model's code."""
    for argument in args:
        if type(argument) in (GeneratorType, map):
            list(argument)


def _reading(read: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: read(self._read(), *args, **kwargs)


def _computing(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    return lambda self, other: self._derived(function, *((other, self) if reflected else (self, other)))


for _name, _function in _READS.items():
    setattr(Watched, f"__{_name}__", _reading(_function))
for _name in _ARITHMETIC:
    setattr(Watched, f"__{_name}__", _computing(getattr(operator, f"__{_name}__"), reflected=False))
    setattr(Watched, f"__r{_name}__", _computing(getattr(operator, f"__{_name}__"), reflected=True))


@contextlib.contextmanager
def watched_draws(watch: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, `random.random()` and its kin draw from what `watch` makes of their generator."""
    with contextlib.ExitStack() as undo:
        for module, generator in SHARED_GENERATORS.items():
            if (stand_in := watch(generator)) is not generator:
                for name in vars(module).keys() & _DRAWS:
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, getattr(stand_in, name))
        yield
