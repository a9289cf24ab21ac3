"""The connectionist temporal classification loss and its gradient, as loops over time."""

from __future__ import annotations

import math
from typing import Any

from exporter import ir
from exporter.frontend.lowering.registry import aten, widened
from exporter.frontend.lowering.validation import checked_indices
from exporter.ir import DType, Size, TensorType, Value


def _column(lengths: Any) -> Value:
    if not isinstance(lengths, Value):
        lengths = ir.stack([ir.as_value(length, DType.I64) for length in lengths], 0)
    return ir.flatten(ir.convert(lengths, DType.I64))[:, None]


def _shifted(x: Value, by: int, fill: Any = -math.inf) -> Value:
    return ir.pad_axis(x, -1, by, -by, fill)


def _log_total(x: Value, axis: int) -> tuple[Value, Value]:
    """The logarithm of a sum of exponentials, as a large and a small term."""
    peak = ir.maximum(ir.reduce_max(x, axis), float(x.dtype.finfo.min))
    return peak, ir.log(ir.reduce_sum(ir.exp(x - ir.unsqueeze(peak, axis)), axis))


class _Lattice:
    """The states are a target's labels with blanks between and around them: [batch, states]."""

    def __init__(
        self, scores: Value, targets: Value, steps: Any, lengths: Any, blank: int, states: Size
    ) -> None:
        self.steps, lengths = _column(steps), _column(lengths)
        order = ir.iota(states)
        starts = ir.cumsum(lengths, 0) - lengths
        starts = ir.positions(targets.shape, 0) * targets.shape[1] if targets.rank == 2 else starts
        is_label = ir.eq(order & 1, 1) & (order < lengths * 2)
        labels = ir.pad_axis(ir.convert(ir.flatten(targets), DType.I64), 0, 1, 0, blank)
        labels = ir.take(labels, ir.select(is_label, starts + order / 2 + 1, 0))
        labels = checked_indices(labels, scores.shape[2])
        self.may_skip = ir.ne(labels, _shifted(labels, 2, blank))
        self.labels = ir.broadcast(labels, (scores.shape[0], *labels.shape))
        self.scores = ir.select(order <= lengths * 2, ir.gather(scores, self.labels, 2), -math.inf)
        self.is_final = (order <= lengths * 2) & (order >= lengths * 2 - 1)

    def sweep(self, start: Value, direction: int) -> tuple[Value, Value]:
        """The log-probability of arriving in each state at each time, and that of the last states."""
        count = self.scores.shape[0]
        may_skip = self.may_skip if direction > 0 else _shifted(self.may_skip, -2, False)

        def step(index: Value, table: Value, state: Value, scores: Value, skips: Value, steps: Value) -> Any:
            time = index if direction > 0 else (count - 1) - index
            skipped = ir.select(skips, _shifted(state, 2 * direction), -math.inf)
            peak, rest = _log_total(ir.stack([state, _shifted(state, direction), skipped], 0), 0)
            # The small terms go first, so that a step rounds the large one only once.
            state = ir.select(time < steps, peak + (rest + ir.take(scores, time)), state)
            return ir.put(table, time, ir.select(time < steps, peak + rest, -math.inf)), state

        initial = ir.select(start, ir.full(start.shape, 0, self.scores.dtype), -math.inf)
        carried = [ir.full_like(self.scores, 0), ir.broadcast(initial, self.scores.shape[1:])]
        table, last = ir.for_loop(count, step, carried, [self.scores, may_skip, self.steps])
        return table, last


@widened(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def ctc_loss(
    scores: Value, targets: Value, steps: Any, lengths: Any, blank: int, _: bool, *, out: Any
) -> Any:
    states = out[1].shape[2]
    ir.in_range(_column(steps), 0, scores.shape[0], "an input length of ctc_loss is out of range")
    counts = ir.in_range(
        _column(lengths), 0, targets.shape[-1], "a target length of ctc_loss is out of range"
    )
    if targets.rank == 1:
        ir.require(
            ir.eq(ir.reduce_sum(counts), targets.numel), "the target lengths do not add up to the targets'"
        )
    lattice = _Lattice(scores, targets, steps, lengths, blank, states)
    arrivals, last = lattice.sweep(ir.iota(states) < 1, 1)
    peak, rest = _log_total(ir.select(lattice.is_final, last, -math.inf), 1)
    return -(peak + rest), ir.swap_axes(arrivals + lattice.scores, 0, 1)


@widened(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def ctc_loss_backward(grad: Value, scores: Value, targets: Value, *rest: Any, out: TensorType) -> Value:
    steps, lengths, loss, forward, blank, zero_infinity = rest
    lattice = _Lattice(scores, targets, steps, lengths, blank, forward.shape[2])
    onward, _ = lattice.sweep(lattice.is_final & ~_shifted(lattice.is_final, -1, False), -1)
    # At each time these sum to the likelihood. Dividing by that sum cancels the rounding that they share.
    visits = ir.softmax(ir.swap_axes(forward, 0, 1) + onward, 2)
    by_label = ir.scatter(ir.full_like(scores, 0), lattice.labels, visits, 2, "add")
    impossible = ir.eq(loss, math.inf)[:, None]
    slope = ir.select(impossible | ir.eq(scores, -math.inf), math.nan, ir.exp(scores) - by_label)
    counted = ir.positions(out.shape, 0) < lattice.steps
    return ir.select(counted & ~impossible if zero_infinity else counted, slope * grad[:, None], 0)
