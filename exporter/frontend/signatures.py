"""The types of what users hand to the export functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch

Model: TypeAlias = "Callable[..., object] | torch.export.ExportedProgram"
# The positional arguments. Each is a tensor, a constant, or a container of those.
Arguments: TypeAlias = "Sequence[object] | torch.Tensor"
# As torch.export takes them: by argument name or by position.
DynamicShapes: TypeAlias = Mapping[str, object] | Sequence[object] | None
LossFunction: TypeAlias = Callable[..., object]
# An operator of `torch.ops`, one of its overloads, or the result of `torch.library.custom_op`.
Operator: TypeAlias = Callable[..., object]
