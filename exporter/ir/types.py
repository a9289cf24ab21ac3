"""Element types and tensor types."""

from __future__ import annotations

import enum
import math
import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .sizes import Shape, Size, is_static, product


class DType(enum.Enum):
    """An element type. The value is its name in NumPy, in torch and in the manifest."""

    BOOL = "bool"
    U8 = "uint8"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    # These only hold quantised levels. Nothing computes in them.
    I4 = "int4"
    U4 = "uint4"
    F8E4M3 = "float8_e4m3fn"
    F8E5M2 = "float8_e5m2"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
        self.is_float: bool = "float" in name
        self.is_integer: bool = "int" in name
        # NumPy gives each int4 a whole byte.
        self.bits: int = int(width[0]) if (width := re.search(r"\d+", name)) else 8
        self.is_half: bool = self.is_float and self.bits == 16
        self.is_storage: bool = self.bits < (16 if self.is_float else 8)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        return _BY_NUMPY[dtype]

    @property
    def lowest(self) -> float:
        """The identity of a maximum."""
        return (
            -math.inf if self.is_float else int(ml_dtypes.iinfo(self.numpy).min) if self.is_integer else False
        )

    @property
    def highest(self) -> float:
        return (
            math.inf if self.is_float else int(ml_dtypes.iinfo(self.numpy).max) if self.is_integer else True
        )

    def identity(self, combine: str) -> float:
        """The element that leaves "add", "mul", "max" or "min" unchanged."""
        return {"add": 0, "mul": 1, "max": self.lowest, "min": self.highest}[combine]

    @property
    def finfo(self) -> np.finfo:
        return ml_dtypes.finfo(self.numpy)

    @property
    def accumulator(self) -> DType:
        """The type that arithmetic is carried out in."""
        return DType.F32 if self.is_half else self

    @property
    def carrier(self) -> DType:
        """The type that int4 or uint4 is unpacked to."""
        return {DType.I4: DType.I8, DType.U4: DType.U8}.get(self, self)

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
COMPUTED_DTYPES = tuple(dtype for dtype in DType if not dtype.is_storage)


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
