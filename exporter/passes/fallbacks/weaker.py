"""Primitives that promise less than the IR's own. Only stand-ins build them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from exporter import ir
from exporter.ir import DType, Trait


def _weaker(
    name: str,
    evaluate: Callable[..., np.ndarray],
    expand: Callable[..., ir.Value] | None,
    doc: str,
    dtype: DType | None = None,
) -> ir.Op:
    def infer(x: ir.TensorType, *_: ir.TensorType) -> ir.TensorType:
        return ir.TensorType(x.shape, dtype or x.dtype)

    return ir.Op(name, infer, evaluate, expand, traits={Trait.ELEMENTWISE}, doc=doc, internal=True)


RECIPROCAL = _weaker("reciprocal", lambda x: 1 / x, lambda x: 1 / x, "1 / x.")
PLAIN_POW = _weaker(
    "plain_pow",
    np.power,
    lambda x, y: ir.exp(y * ir.log(x)),
    "A power of a positive base, where both operands are finite.",
)
PLAIN_TANH = _weaker(
    "plain_tanh", np.tanh, ir.tanh, "A tanh with a small absolute error, but not a small relative error."
)
SMALL_SIN = _weaker("small_sin", np.sin, ir.sin, "The sine of an angle from 0 to about a third of a turn.")
WHOLE_TO_INT = _weaker(
    "whole_to_int",
    lambda x: x.astype(np.int64).astype(np.int32),
    None,
    "Converts whole floats to int32. How other floats round is unspecified.",
    DType.I32,
)
ROUGH_SIN = _weaker("rough_sin", np.sin, None, "A sine whose error grows with the angle.")
ROUGH_COS = _weaker("rough_cos", np.cos, None, "A cosine whose error grows with the angle.")
