"""Autograd's ZeroTensors, such as the gradient of `sgn`, which stay zero even when multiplied by infinity.

PyTorch marks them with a dispatch key. Under functionalization that key fixes dynamic sizes, and crashes
the process on some views. So a trace gets plain tensors, and follows eager's rules here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten: Any = torch.ops.aten
ZEROS = aten._efficientzerotensor.default

# Given which of the first two operands are ZeroTensors, says whether the result is one.
_RULES: dict[Any, Callable[[Sequence[bool]], bool]] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.linalg_cross.default), any),
    **dict.fromkeys((aten.dot.default, aten.vdot.default), any),
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor), all),
    aten.div.Tensor: lambda zero: zero[0] and not zero[1],
}


def exact_zeros_like(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else ZEROS(gradient.shape, dtype=gradient.dtype)


class ExactZeros:
    def __init__(self) -> None:
        self._known: dict[int, torch.Tensor] = {}

    def absorbs(self, op: Any, args: Sequence[Any], result: Any) -> bool:
        """Records a call. True if eager returns a ZeroTensor for the call without computing anything."""
        if op is not ZEROS and not self._known:
            return False
        zero = [id(arg) in self._known for arg in args[:2]]
        absorbed = op in _RULES and _RULES[op](zero)
        is_view = op.is_view or op is aten._unsafe_view.default
        if absorbed or op is ZEROS or (is_view and zero[0]):
            self._known.update(
                {id(tensor): tensor for tensor in (result if isinstance(result, list) else [result])}
            )
        return absorbed
