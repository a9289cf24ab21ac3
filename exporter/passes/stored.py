"""The operation that stands for a weight whose elements the module holds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from exporter import ir


@dataclass(eq=False)
class Weight:
    """Compared by identity, so that no pass reads the elements unless it means to."""

    name: str
    array: np.ndarray = field(repr=False)


STORED = ir.Op(
    "stored",
    lambda weight: ir.TensorType(weight.array.shape, ir.DType.of(weight.array.dtype)),
    lambda weight: weight.array,
    doc="A named weight that the module holds.",
    internal=True,
)


def weight_of(value: ir.Value) -> Weight | None:
    return value.node.attrs["weight"] if value.node and value.node.op is STORED else None
