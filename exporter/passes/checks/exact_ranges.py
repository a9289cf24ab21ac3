"""Ranges of integers on a target that holds only some of them exactly."""

from __future__ import annotations

import math

from exporter import ir
from exporter.ir import Value

from ..limits import Limits
from ..ranges import Range, Ranges

_MULTIPLYING = ir.op_names("mul", "shift_left", "reduce_sum", "cumsum", "put", "scatter")


class ExactRanges(Ranges):
    """A narrowed value is taken to fit int32, since each input and each doubtful result is checked."""

    def __init__(self, graph: ir.Graph, limits: Limits) -> None:
        super().__init__(graph, limits.integer_bits)
        self._narrowed, edge = limits.narrowed, 1 << (limits.integer_bits - 1)
        self.held = Range(-edge, edge - 1)

    def unwrapped(self, value: Value) -> Range:
        found = super().unwrapped(value)
        return self.held if value.dtype in self._narrowed and not self._is_held(found, value) else found

    def is_proved(self, value: Value) -> bool:
        """Whether the target holds the exact result of the value's operation, whatever the inputs are."""
        return self._is_held(super().unwrapped(value), value)

    def _is_held(self, found: Range, value: Value) -> bool:
        """A size without a limit is held, and so is a count or an offset of it. A multiple may not be."""
        ends, node = found.numbers, value.node
        is_multiple = node is not None and node.op.name in _MULTIPLYING
        if node and is_multiple and any(map(math.isinf, ends)):
            factors = node.inputs if node.is_a("mul") else node.inputs[-1:]
            return any(self[factor].within(-1, 1) for factor in factors)
        low, high = self.held.numbers
        return all(math.isinf(end) or low <= end <= high for end in ends)
