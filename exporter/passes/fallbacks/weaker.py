"""Primitives that promise less than the IR's own. A target that has one supports it by its name."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.ir import DType


class _Weaker(ir.Op):
    """Only stand-ins build these, so they are not in `ir.OPS`."""

    def __post_init__(self) -> None:
        self.elementwise = True


RECIPROCAL = _Weaker("reciprocal", lambda x: x, lambda x: 1 / x, lambda x: 1 / x)
# A power of a positive base, where both operands are finite.
PLAIN_POW = _Weaker("plain_pow", lambda x, y: x, np.power, lambda x, y: ir.exp(y * ir.log(x)))
# A tanh whose error is small beside 1, but not beside a small result.
PLAIN_TANH = _Weaker("plain_tanh", lambda x: x, np.tanh, ir.tanh)
# A conversion of whole floats to int32, however it would round others.
WHOLE_TO_INT = _Weaker(
    "whole_to_int", lambda x: ir.TensorType(x.shape, DType.I32), lambda x: x.astype(np.int64).astype(np.int32)
)
