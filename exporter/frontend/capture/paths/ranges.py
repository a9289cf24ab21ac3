"""`for` loops whose number of turns depends on data: over a `range`, or over a tensor's rows."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private

from . import bytecode
from .continuation import Turns

TURNS: contextvars.ContextVar[Turns] = contextvars.ContextVar("turns")


def _is_data(bound: object) -> bool:
    if isinstance(bound, Tensor):
        return torch_private.is_functional(bound)
    return isinstance(bound, torch.SymInt) and bound.node.hint is None


def data_range(*bounds: Any) -> Any:
    """In the head of a `for` loop, counts with a tensor, so that every turn is the same to Python."""
    frame = sys._getframe(1)
    bounds = tuple(
        bound.item() if isinstance(bound, Tensor) and _is_data(bound) else bound for bound in bounds
    )
    loop = bytecode.loop_over_result(frame.f_code, frame.f_lasti) if any(map(_is_data, bounds)) else None
    if loop is None or not all(isinstance(bound, (int, torch.SymInt)) for bound in bounds) or len(bounds) > 3:
        return range(*bounds)
    TURNS.get().counted_in_graph.add((frame, loop.first))
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, last = (torch.scalar_tensor(bound, dtype=torch.int64) for bound in (start, stop))
    return (count.item() for count in _count(first, last, range(0, 0, step).step))


def _count(start: Tensor, stop: Tensor, step: int) -> Iterator[Tensor]:
    count = start + stop * 0  # A count of constants alone would be worked out at export time.
    while count < stop if step > 0 else count > stop:
        yield count
        count = count + step


def loop_over_data(tensor: Tensor, frame: FrameType) -> bytecode.Span | None:
    """The frame's `for` loop, if it is about to take the rows of a tensor whose length depends on data."""
    is_selection = tensor.dim() and _is_data(tensor.shape[0])
    return bytecode.loop_after(frame.f_code, frame.f_lasti) if is_selection else None


def data_rows(tensor: Tensor, frame: FrameType, loop: bytecode.Span) -> Iterator[Tensor]:
    TURNS.get().counted_in_graph.add((frame, loop.first))
    start, stop = (torch.scalar_tensor(bound, dtype=torch.int64) for bound in (0, tensor.shape[0]))
    return (tensor.index_select(0, row[None]).squeeze(0) for row in _count(start, stop, 1))
