"""Counter-based random bits: Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers"."""

from __future__ import annotations

from ..graph import Op, Value
from ..sizes import Size, ceildiv
from ..traits import Trait
from ..types import DType, TensorType
from . import elementwise as e
from .checks import same_type
from .shape import concat, iota, slice_axis

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _random_bits_type(key: TensorType, stream: int, count: Size) -> TensorType:
    same_type(TensorType((2,), DType.I32), key)
    return TensorType((count,), DType.I32)


def _threefry(key: Value, stream: int, count: Size) -> Value:
    keys = [key[0], key[1], key[0] ^ key[1] ^ _PARITY]
    left, right = keys[0] + stream, iota(ceildiv(count, 2), DType.I32) + keys[1]
    for turn in range(20):
        amount = _ROTATIONS[turn % 8]
        left = left + right
        right = (e.shift_left(right, amount) | e.shift_right_logical(right, 32 - amount)) ^ left
        if turn % 4 == 3:
            injection = turn // 4 + 1
            left, right = left + keys[injection % 3], right + (keys[(injection + 1) % 3] + injection)
    return slice_axis(concat([left, right], 0), 0, 0, count)


RANDOM_BITS = Op(
    "random_bits",
    _random_bits_type,
    expand=_threefry,
    signature="key, *, stream, count",
    traits={Trait.COMPOSITE},
    doc="`count` int32 words of Threefry-2x32. The counters are (stream, 0), (stream, 1) and so on. All"
    " their first words come before the second ones.",
)


def random_bits(key: Value, stream: int, count: Size) -> Value:
    return RANDOM_BITS(key, stream=stream, count=count)
