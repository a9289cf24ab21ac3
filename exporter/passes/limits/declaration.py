"""What a target declares about the tensors that it can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from exporter import ir
from exporter.ir import DType

_NARROWER = {DType.I64: DType.I32, DType.F64: DType.F32}


@dataclass(frozen=True)
class Limits:
    """The defaults allow everything."""

    # Without int64 or float64, those are narrowed to 32 bits. Other missing dtypes are refused.
    dtypes: frozenset[DType] = frozenset(DType)
    # Dtypes that the entry function takes and gives as another one, such as bool as float32.
    passed_as: Mapping[DType, DType] = field(default_factory=dict)
    max_rank: int | None = None
    # Without rank 0, a scalar has the shape [1]. The fill of a `pad` is the one exception.
    scalars: bool = True
    empty_tensors: bool = True
    dynamic_sizes: bool = True
    # An index out of range is an error that the runtime reports, so it is safe without a clamp.
    checks_indices: bool = False
    # Convolutions and pools reach `emit` as "conv_channels_last" and so on; see `to_channels_last`.
    channels_last: bool = False
    # If not, the overflow of an int32 sum is undefined, and sums are rewritten so that none occurs.
    wraps_sums: bool = True
    # The entry function takes and gives int8 levels in place of the first and the last float tensors.
    takes_levels: bool = False

    @cached_property
    def narrowed(self) -> dict[DType, DType]:
        return {
            wide: narrow
            for wide, narrow in _NARROWER.items()
            if wide not in self.dtypes and narrow in self.dtypes
        }

    @property
    def holds_integers_as_floats(self) -> bool:
        return self.passed_as.get(DType.I32, DType.I32).is_float

    @property
    def integer_bits(self) -> int:
        """The width, with the sign, up to which the target's integer arithmetic is exact."""
        if (held := self.passed_as.get(DType.I64)) and held.is_float:
            return int(held.finfo.nmant) + 2
        return self.narrowed.get(DType.I64, DType.I64).bits

    @property
    def limits_ranks(self) -> bool:
        return self.max_rank is not None or not self.scalars

    def allows_rank(self, rank: int) -> bool:
        return (self.scalars or rank > 0) and (self.max_rank is None or rank <= self.max_rank)

    def entry_shape(self, shape: ir.Shape) -> ir.Shape:
        """The shape in which the entry function takes or gives a tensor. An empty tensor becomes [1]."""
        if not ir.is_static(shape):
            return shape
        if 0 in shape and not self.empty_tensors:
            return (1,)
        return shape if self.allows_rank(len(shape)) else (math.prod(map(int, shape)),)
