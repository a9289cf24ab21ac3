"""Proposes what to keep in float32, and a loss scale, from the ranges that a trace saw."""

from __future__ import annotations

import math
from collections.abc import Sequence

from exporter import ir
from exporter.compiler.precision import Precision, operator_name

from .findings import NodeRow

# Rounding alone costs a tensor less than one epsilon of its norm. More than this is lost to the range.
_TOLERATED_EPSILONS = 1
# Room for gradients that are larger on another batch.
_HEADROOM = 8
# These compute nothing from their operand, so it makes no difference whether they are kept.
_IDLE = ("detach", "alias", "clone", "ones_like", "zeros_like", "full_like")


def propose_loss_scale(rows: Sequence[NodeRow], half: ir.DType, current: float) -> float:
    """A power of two that brings the backward pass into range, or `current` if it is in range."""
    backward = [row for row in rows if row.is_gradient and row.dtype == "float32" and row.largest]
    if not any(is_out_of_range(row, half) for row in backward):
        return current
    room = float(half.finfo.max) / _HEADROOM / max(row.largest for row in backward)
    return current * 2.0 ** min(math.floor(math.log2(room)), 24)


def is_out_of_range(row: NodeRow, half: ir.DType) -> bool:
    return row.overflows or row.loss > _TOLERATED_EPSILONS * float(half.finfo.eps)


def propose_keep_f32(rows: Sequence[NodeRow], precision: Precision, diverging: bool = False) -> list[str]:
    """The places that make or use a tensor that the half type cannot hold.

    With `diverging`, also those whose result is wrong on the runtime's own operands.
    """
    unfit = {row.name for row in rows if is_out_of_range(row, precision.dtype)}
    entries = list(precision.keep_f32)
    for row in (candidate for candidate in rows if operator_name(candidate.origin.aten) not in _IDLE):
        involved = (
            row.name in unfit or not unfit.isdisjoint(row.operands) or (diverging and row.verdict == "wrong")
        )
        if involved and not Precision(precision.dtype, tuple(entries)).exempts(row.origin):
            module, operator = row.origin.module, operator_name(row.origin.aten)
            is_layer = module and not any(other.origin.module.startswith(f"{module}.") for other in rows)
            entries.append(module if is_layer else f"{module}:{operator}" if module else operator)
    return entries
