"""Judges a tensor against expected values and a tolerance. Needs NumPy only, so stored cases can use it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

PASS, INCONCLUSIVE, WRONG = "pass", "inconclusive", "wrong"
_BEST_FIRST = (PASS, INCONCLUSIVE, WRONG)
_PIECE = 1 << 15


@dataclass(frozen=True, eq=False)
class Expectation:
    """An element passes when its error is at most `absolute + relative * |value|`.

    A greater error is inconclusive if it fits with `doubt` in the place of `absolute`, and otherwise wrong.
    Both are one number, or one for each element. The error is infinite where an integer, a boolean, a NaN or
    an infinity is not matched exactly.
    """

    values: np.ndarray
    relative: float = 0.0
    absolute: float | np.ndarray = 0.0
    doubt: float | np.ndarray = 0.0

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {each.name: np.asarray(getattr(self, each.name)) for each in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Expectation:
        return cls(arrays["values"], float(arrays["relative"]), arrays["absolute"], arrays["doubt"])


@dataclass(frozen=True)
class Comparison:
    """`error` and `limit` are those of the element that used the greatest share of its limit."""

    verdict: str
    error: float = 0.0
    limit: float = 0.0
    detail: str = ""


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=_BEST_FIRST.index, default=PASS)


def is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def computable(array: np.ndarray) -> np.ndarray:
    """At least one axis, and no half type: NumPy is slow and lossy in those."""
    narrow = not is_exact(array.dtype) and array.dtype.itemsize < 4
    return np.atleast_1d(array.astype(np.float32) if narrow else array)


def pieces(first: np.ndarray, *others: Any) -> Iterator[list[Any]]:
    """Matching flat slices, so small that their temporaries stay in the cache. A number stays as it is."""
    flat = [
        first.reshape(-1),
        *(other.reshape(-1) if np.ndim(other) or _is_like(other, first) else other for other in others),
    ]
    for start in range(0, first.size, _PIECE):
        yield [array[start : start + _PIECE] if np.ndim(array) else array for array in flat]


def _is_like(item: Any, array: np.ndarray) -> bool:
    return isinstance(item, np.ndarray) and item.shape == array.shape


def magnitudes(values: np.ndarray) -> np.ndarray:
    """Absolute values, with zero for those that are not finite."""
    with np.errstate(all="ignore"):
        result = np.abs(computable(values))
    if not np.isfinite(result.max(initial=0)):
        result[~np.isfinite(result)] = 0
    return result


def distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The error of each element, as `Expectation` defines it."""
    one, other = computable(one), computable(other)
    if is_exact(other.dtype):
        return np.where(one == other, np.float32(0), np.float32(np.inf))
    if other.dtype.kind == "c":
        return np.maximum(distances(one.real, other.real), distances(one.imag, other.imag))
    with np.errstate(all="ignore"):
        result = np.abs(one - other)
    if not np.isfinite(result.max(initial=0)):
        special = ~np.isfinite(result)
        one, other = one[special], other[special]
        result[special] = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, np.inf)
    return result


def join_pairs(pairs: np.ndarray) -> np.ndarray:
    """The complex tensor that an artifact stores with a last axis of size 2."""
    pairs = np.ascontiguousarray(computable(pairs))
    return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]


def compare(actual: np.ndarray, expectation: Expectation) -> Comparison:
    """Complex values may come as pairs. The dtype is for the caller to check: a reference may be wider."""
    values = expectation.values
    if values.dtype.kind == "c" and actual.dtype.kind != "c" and actual.shape == (*values.shape, 2):
        actual = join_pairs(actual)
    if actual.shape != values.shape:
        return mismatch(f"the shape is {list(actual.shape)}, but should be {list(values.shape)}")
    if not values.size:
        return Comparison(PASS)
    worst, worst_rank, error, limit = 0, (-1, 0.0), 0.0, 0.0
    start, counts = 0, [0, 0, 0]
    with np.errstate(all="ignore"):
        for got, wanted, absolute, doubt in pieces(actual, values, expectation.absolute, expectation.doubt):
            errors = distances(got, wanted)
            sized = (
                magnitudes(wanted) * expectation.relative if expectation.relative else np.zeros_like(errors)
            )
            limits = sized + absolute
            shares = np.fmax(errors / limits, 0)
            grade = 0
            if (missed := (errors > limits) | np.isinf(errors)).any():
                wrong = missed & (errors > sized + doubt)
                grade, failing = (2, wrong) if wrong.any() else (1, missed)
                counts[grade] += int(np.count_nonzero(failing))
                shares = np.where(failing, shares, -1)
            at = int(shares.argmax())
            if (rank := (grade, float(shares[at]))) > worst_rank:
                worst, worst_rank, error, limit = start + at, rank, float(errors[at]), float(limits[at])
            start += errors.size
    if not (grade := worst_rank[0]):
        return Comparison(PASS, error, limit)
    got, wanted = (computable(array.flat[worst : worst + 1])[0] for array in (actual, values))
    detail = f"{got!s} should be {wanted!s}"
    if values.size > 1:
        index = [int(position) for position in np.unravel_index(worst, values.shape)]
        detail = f"{counts[grade]} of {values.size} elements differ; at {index}, {detail}"
    if is_exact(values.dtype):
        error = float(abs(got.item() - wanted.item()))
    return Comparison(_BEST_FIRST[grade], error, limit, detail)


def mismatch(detail: str) -> Comparison:
    """A difference that has no size."""
    return Comparison(WRONG, np.inf, 0.0, detail)
