"""Tables that a model builds for the largest size so far, and keeps.

The program builds the table that each call needs. That is right if what the model has kept makes no
difference, which eager runs show: a rotary table passes, and one that is rescaled as it grows does not.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exporter.frontend import structure
from exporter.frontend.sandbox import sandbox
from exporter.frontend.tensors import resized

from .captured import Captured
from .draws import numbered_streams
from .session import Call

# Tables of different lengths may differ by a rounding, as when a vector kernel computes more of one.
_TOLERANCE = 1e-5


def is_only_a_cache(call: Call, captured: Captured) -> bool:
    """Whether each size gives the same results in a first call as after larger and smaller ones."""
    axes, example = captured.sizes.axes.values(), captured.sizes.example
    given = {axis.name: axis.given for axis in axes}
    others = [{name: change(size) for name, size in example.items()} for change in _CHANGES]
    points = [
        sizes for sizes in (given, example, *others) if all(axis.admits(sizes[axis.name]) for axis in axes)
    ]
    fresh = [(sizes, results) for sizes in points if (results := _results(call, captured, [sizes]))]
    fresh.sort(key=lambda pair: sum(pair[0].values()))
    series = [*fresh, *fresh[::-1]]
    after = _results(call, captured, [sizes for sizes, _ in series])
    return (
        len({tuple(sizes.values()) for sizes, _ in fresh}) > 2
        and len(after) == len(series)
        and all(_agree(first, later) for (_, (first,)), later in zip(series, after, strict=True))
    )


_CHANGES = (lambda size: size // 2, lambda size: size + 1, lambda size: 2 * size, lambda size: 4 * size + 1)


def _results(
    call: Call, captured: Captured, series: list[Mapping[str, int]] | list[dict[str, int]]
) -> list[Any]:
    """Empty if the model fails. Weights that a call updates are put back before the next."""
    slots = [slot for slot in captured.inputs if slot.value is not None]
    found = []
    try:
        with sandbox(call.model, call.loss_fn) as copy, torch.no_grad():
            updated = {slot.of for slot in captured.outputs}
            kept = [
                (slot.value, slot.value.clone())
                for slot in slots
                if slot.name in updated and slot.value is not None
            ]
            for sizes in series:
                inputs = {
                    slot.name: resized(copy(slot.value), captured.sizes.shape_at(slot.fake, sizes))
                    for slot in slots
                    if slot.role == "input" and slot.value is not None
                }
                args, kwargs = structure.unflatten_arguments(captured.arguments, inputs)
                with numbered_streams():
                    tensors, tree = structure.flatten(call.model(*args[: len(call.args)], **kwargs), "output")
                found.append((tree, [tensor.clone() for tensor in tensors.values()]))
                for tensor, before in kept:
                    tensor.copy_(before)
    except Exception:
        return []
    return found


def _agree(first: Any, later: Any) -> bool:
    return first[0] == later[0] and all(
        one.shape == other.shape and torch.allclose(one, other, _TOLERANCE, _TOLERANCE / 10, equal_nan=True)
        for one, other in zip(first[1], later[1], strict=True)
    )
