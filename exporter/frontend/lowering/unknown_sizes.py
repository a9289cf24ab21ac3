"""Handles data-dependent sizes in a whole graph's cotangents and assumptions."""

from __future__ import annotations

from typing import Any

import torch

from exporter import ir
from exporter.errors import Refusal, UnsupportedError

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


def refuse_hidden_assumptions(graph: ir.Graph) -> None:
    """A caller checks the assumptions, and cannot be told a size from inside a branch or a loop."""
    assumed = graph.scope.assumed_symbols()
    inner = (node for outer in graph.nodes for region in outer.regions for node in region.walk())
    reason = "a data-dependent size inside a branch or a loop cannot be checked at run time"
    if found := [node.origin for node in inner if str(node.attrs.get("defines")) in assumed]:
        refusals = [Refusal(origin.aten, reason, str(origin)) for origin in found]
        raise UnsupportedError.listing(
            refusals, "Move these operators out of the branch or loop, or use torch.where."
        )
