"""What a trace found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from exporter.frontend.tensors import dtype_name
from exporter.ir import Origin

from .nodes import operator_node, origin_of
from .reproducer import Reproducer

_FIRST_VALUES = 3
# How a diverging node was found to be at fault.
CAUSES = {
    "own": "its own error: the node is also wrong when exported alone and given eager's operands",
    "context": "not its own error: the node is right alone, and wrong together with the nodes before it",
    "hidden": "found by bisection: like a fusion fault, the error vanishes when intermediates are exposed",
    "capture": "the traced graph itself differs from the model, before any lowering",
}


@dataclass
class NodeRow:
    """One tensor. Its range and values are eager's, and leave out NaN and the infinities."""

    origin: Origin
    shape: tuple[int, ...]
    dtype: str
    low: float | None
    high: float | None
    smallest: float | None  # The least magnitude that is not zero.
    first: list[Any]
    # The runtime's largest error: against eager, and against eager on the runtime's own operands.
    error: float = 0.0
    own_error: float = 0.0
    verdict: str = "pass"  # Judges `own_error`.
    # At half precision: whether a value overflows, the share flushed to zero, and the rounding error's norm.
    overflows: bool = False
    flushed: float = 0.0
    loss: float = 0.0
    operator: str = ""  # The operator's own node: a different node if the operator has several results.
    operands: tuple[str, ...] = ()
    is_gradient: bool = False

    @classmethod
    def of(cls, node: fx.Node, tensor: Tensor) -> NodeRow:
        flat = (tensor.abs() if tensor.is_complex() else tensor).reshape(-1)
        flat = flat if flat.dtype in (torch.float32, torch.float64) else flat.double()
        finite = flat if flat.isfinite().all() else flat[flat.isfinite()]
        low, high = (float(extreme) for extreme in finite.aminmax()) if finite.numel() else (None, None)
        sizes = finite.abs().masked_fill_(finite == 0, torch.inf)
        smallest = float(sizes.min()) if low or high else None
        first = [
            str(value) if isinstance(value, complex) else value
            for value in tensor.reshape(-1)[:_FIRST_VALUES].tolist()
        ]
        operands = tuple(operand.name for operand in operator_node(node).all_input_nodes)
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        return cls(
            origin_of(node),
            shape,
            dtype,
            low,
            high,
            smallest,
            first,
            operator=operator_node(node).name,
            operands=operands,
        )

    @property
    def name(self) -> str:
        return self.origin.fx_node

    @property
    def largest(self) -> float:
        return max(abs(self.low or 0.0), abs(self.high or 0.0))

    def note_range(self, tensor: Tensor, half: torch.dtype) -> None:
        if tensor.dtype is torch.float32 and self.smallest is not None:
            values = tensor.nan_to_num(0, 0, 0)
            rounded = values.to(half).float()
            self.overflows = bool(rounded.isinf().any())
            self.flushed = 1 - float(rounded.count_nonzero() / values.count_nonzero())
            if not self.overflows:
                self.loss = float(((rounded - values) / self.largest).norm() / (values / self.largest).norm())

    def to_json(self) -> dict[str, Any]:
        row = dataclasses.asdict(self)
        origin = row.pop("origin")
        return {"name": origin.pop("fx_node"), **origin, **row}


@dataclass
class Divergence:
    origin: Origin
    cause: str  # One of CAUSES.
    detail: str
    reproducer: Reproducer | None = None

    def __str__(self) -> str:
        origin = self.origin
        head = f"first node that diverges: {origin.fx_node} ({origin.aten}) at {origin}"
        return "\n  ".join(filter(None, [head, self.detail, CAUSES[self.cause]]))


@dataclass
class Trace:
    rows: list[NodeRow] = field(default_factory=list)
    divergence: Divergence | None = None
