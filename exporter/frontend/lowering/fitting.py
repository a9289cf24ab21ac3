"""Polynomial fits to SciPy's functions, made at export time for the precision that a dtype needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from exporter import ir
from exporter.ir import Value


def special(name: str, *arguments: Any) -> Any:
    import scipy.special  # Slow to import, and few models need it.

    return getattr(scipy.special, name)(*arguments)


def piecewise(x: Value, function: Callable[[float], float], edges: Sequence[float]) -> Value:
    """A smooth function, with one polynomial between each two edges. Fits are cached by `function`."""
    (low, high), *others = itertools.pairwise(edges)
    result = ir.approximate(x, function, low, high)
    for low, high in others:
        result = ir.select(x <= low, result, ir.approximate(x, function, low, high))
    return result
