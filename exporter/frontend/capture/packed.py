"""Packed sequences, and the recurrent layers that take them. The layers run on the padded batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from exporter.frontend.raising import require
from exporter.ir import Inexpressible

aten: Any = torch.ops.aten

_ATTRIBUTE = "_exported_packing"
# A gate's input at which every sigmoid is exactly 0 or 1, and which float16 still holds.
_SATURATED = 1e4


class Packing(NamedTuple):
    """What a traced `batch_sizes` was made from."""

    lengths: Tensor
    steps: Any  # The padded length.
    places: Tensor  # Of each packed row, among the padded ones.

    @property
    def is_real(self) -> Tensor:
        """[steps, batch]"""
        return torch.arange(self.steps)[:, None] < self.lengths

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def padded(self, data: Tensor, fill: Any = 0) -> Tensor:
        rows = data.new_full((self.steps * self.lengths.shape[0], *data.shape[1:]), fill)
        return rows.index_copy(0, self.places, data).unflatten(0, (self.steps, self.lengths.shape[0]))


def packing_of(batch_sizes: Tensor) -> Packing | None:
    return vars(batch_sizes).get(_ATTRIBUTE)


def _packing(batch_sizes: Tensor) -> Packing:
    if (packing := packing_of(batch_sizes)) is None:
        raise Inexpressible("a PackedSequence must be packed inside the model; pass it the padded batch")
    return packing


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.shape != x.shape[1:2]:
        raise RuntimeError("pack_padded_sequence needs one length for each sequence")
    require((lengths > 0) & (lengths <= x.shape[0]), "a sequence's length is 0, or more than its padded one")
    require(lengths[:-1] >= lengths[1:], "the lengths of a packed batch are not in decreasing order")
    is_real = torch.arange(x.shape[0])[:, None] < lengths
    packing, counts = Packing(lengths, x.shape[0], is_real.flatten().nonzero()[:, 0]), is_real.sum(1)
    batch_sizes = counts[counts > 0]
    setattr(batch_sizes, _ATTRIBUTE, packing)
    return packing.packed(x), batch_sizes


def _unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, total: Any
) -> tuple[Tensor, Tensor]:
    packing = _packing(batch_sizes)
    padded = packing.padded(data, fill)
    padded = pad(padded, [0, 0] * (padded.dim() - 1) + [0, total - packing.steps], value=fill)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()


def _one_way(
    op: Any, x: Tensor, packing: Packing, start: Sequence[Tensor], weights: Sequence[Tensor], has_bias: bool
) -> tuple[Tensor, list[Tensor]]:
    """One layer from the first step to the last. Gives the outputs, and the state at each sequence's end."""
    if op is aten.lstm:
        # A further feature marks the padding, where it shuts the input gate and holds the forget gate open.
        gates = torch.tensor([-_SATURATED, _SATURATED, 0, 0], dtype=x.dtype)
        column = gates.repeat_interleave(weights[0].shape[0] // 4)[:, None]
        x = torch.cat([x, (~packing.is_real)[..., None].to(x.dtype)], 2)
        weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    outputs, _, *cell = op.input(
        x, start if op is aten.lstm else start[0], weights, has_bias, 1, 0.0, False, False, False
    )
    last = (packing.lengths - 1)[None, :, None].expand(1, -1, outputs.shape[2])
    return outputs, [outputs.gather(0, last), *cell]


def _layers(
    op: Any, data: Tensor, batch_sizes: Tensor, start: Any, weights: Sequence[Tensor], *options: Any
) -> Any:
    has_bias, depth, dropout, training, bidirectional = options
    packing, sides = _packing(batch_sizes), 1 + bidirectional
    states, each = list(start) if op is aten.lstm else [start], len(weights) // (depth * sides)
    steps, is_real = torch.arange(packing.steps)[:, None], packing.is_real
    mirror = torch.where(is_real, packing.lengths - 1 - steps, steps)[..., None]

    def turned(x: Tensor, side: int) -> Tensor:
        return x.gather(0, mirror.expand_as(x)) if side else x

    x, finals = packing.padded(data), []
    for layer in range(depth):
        if layer and dropout and training:  # Eager draws for the packed rows.
            x = packing.padded(torch.dropout(packing.packed(x), dropout, True))
        halves = []
        for side, at in enumerate(range(layer * sides, (layer + 1) * sides)):
            own = [state[at : at + 1] for state in states], weights[at * each : (at + 1) * each]
            outputs, last = _one_way(op, turned(x, side), packing, *own, has_bias)
            halves.append(turned(outputs, side))
            finals.append(last)
        x = torch.where(is_real[..., None], torch.cat(halves, 2), 0)
    return packing.packed(x), *map(torch.cat, zip(*finals, strict=True))


PACKING: dict[Any, Callable[..., Any]] = {
    aten._pack_padded_sequence.default: _pack,
    **{op.data: functools.partial(_layers, op) for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)},
}
# Its length is an int to the operator, which would ask a symbolic one for its value.
UNPACKING = {torch._pad_packed_sequence: _unpack}
