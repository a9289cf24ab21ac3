"""Where a model has float64 of its own, as opposed to that of Python's floats, an optimizer or a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from exporter.ir import Origin


def holds_float64(item: object) -> bool:
    """Whether this is a float64 or complex128 tensor, or a sequence with one."""
    if isinstance(item, (list, tuple)):
        return any(map(holds_float64, item))
    return isinstance(item, torch.Tensor) and item.dtype in (torch.float64, torch.complex128)


@dataclass
class OwnFloat64:
    # The names of the model's float64 arguments and weights.
    inputs: set[str] = field(default_factory=set)
    # The files and lines at which a call into torch gave the model a float64 tensor.
    lines: set[tuple[str, int]] = field(default_factory=set)

    def note(self, origin: Origin) -> None:
        if not origin.full_precision:
            self.lines.add((origin.file, origin.line))

    def covers(self, origin: Origin) -> bool:
        return (origin.file, origin.line) in self.lines
