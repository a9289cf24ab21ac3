"""Handles data-dependent sizes in a whole graph's cotangents and assumptions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from exporter import ir

from .pairs import Complex
from .promotion import dtype_of
from .symbols import Symbols


def cotangent_type(fake: torch.Tensor, symbols: Symbols) -> ir.TensorType:
    """Where an output's size depends on data, its cotangent's axis has a size of its own."""
    shape = [
        symbols.scope.declare_unknown() if symbols.depends_on_data(size) else symbols.size(size)
        for size in fake.shape
    ]
    return ir.TensorType((*shape, *[2] * fake.is_complex()), dtype_of(fake.dtype.to_real()))


def fitted_cotangent(given: Any, shape: ir.Shape, scope: ir.Scope) -> Any:
    """Once the output's shape is known, its cotangent is cut to it, or filled up with ones."""
    parts = [given.real, given.imag] if isinstance(given, Complex) else [given]
    for axis, (own, size) in enumerate(zip(parts[0].shape, shape, strict=True)):
        if own != size:
            scope.symbols[str(own)].high = size
            parts = [
                ir.resize_axis(part, axis, size, fill) for part, fill in zip(parts, (1, 0), strict=False)
            ]
    return Complex(*parts) if isinstance(given, Complex) else parts[0]


@contextlib.contextmanager
def checking_own_assumptions(scope: ir.Scope) -> Iterator[None]:
    """Around a region's body. A caller cannot be told the sizes inside, so the region checks them."""
    outer, known = set(scope.symbols), len(scope.assumptions)
    yield
    for assumption in scope.assumptions[known:]:
        comparison, *sides = assumption
        if any(ir.sizes.symbols_of(side) - outer for side in sides):
            scope.assumptions.remove(assumption)
            holds = getattr(ir, comparison)(*(ir.constant(side, ir.DType.I64) for side in sides))
            ir.require(holds, "a size that depends on data does not fit its use")
