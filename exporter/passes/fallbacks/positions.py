"""Vectors of positions for a target without `iota`, which take little room however long they are."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.ir import DType, Value

_LONGEST_CONSTANT = 4096


def positions(length: int, dtype: DType = DType.I64, flipped: int = 0) -> Value:
    """`iota(length) ^ flipped`.

    A long vector is the outer sum of two short constants. Folding leaves that sum alone, and so does not
    store all that is computed from it.
    """
    if length <= _LONGEST_CONSTANT or dtype.bits < 32:
        return ir.constant(np.arange(length) ^ flipped, dtype)
    width = 1 << (length.bit_length() // 2)
    rows = (np.arange(-(-length // width)) ^ (flipped // width)) * width
    table = ir.constant(rows[:, None], dtype) + ir.constant(np.arange(width) ^ (flipped % width), dtype)
    return ir.slice_axis(ir.flatten(table), 0, 0, length)
