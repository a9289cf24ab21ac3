"""Turns eager's own error in a tensor into an expectation. See docs/reference/checking.md."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .compare import Expectation, distances, is_exact, magnitudes, pieces

# How many times eager's own error another implementation may have.
MULTIPLE = 4
# Noise above this share of a tensor swamps it.
CEILING = 0.1
# An element that moves this many times more than most others has jumped, and leaves their limit alone.
_JUMP = 32
# A value this large, and this many times the median, is taken for the fill of a mask.
_FILL = 8192
_SAMPLE = 4096


@dataclass(frozen=True)
class Precision:
    step: float  # The size of one rounding.
    relative: float  # Always allowed, as a share of the value.
    plausible: float  # The share of a tensor's scale that rounding explains without further evidence.
    negligible: float  # The share of a call's scale below which a tensor of pure noise counts as zero.
    tiny: float  # Hardware may flush smaller values to zero.


PRECISIONS = {
    # PyTorch's own special functions are far from the last bit of float64. This still tells it from float32.
    "float64": Precision(2**-36, 2**-33, 2**-29, 2**-18, 2**-1022),
    "float32": Precision(2**-23, 2**-20, 2**-16, 2**-11, 2**-126),
    "float16": Precision(2**-10, 2**-9, 2**-7, 2**-6, 2**-23),
    "bfloat16": Precision(2**-7, 2**-6, 2**-6, 2**-6, 2**-126),
}
PRECISIONS |= {f"complex{2 * bits}": PRECISIONS[f"float{bits}"] for bits in (16, 32, 64)}
# No tensor has this type. It has float16's digits and float32's range.
PRECISIONS["tf32"] = replace(PRECISIONS["float16"], tiny=PRECISIONS["float32"].tiny)
# A runtime that computes float32 in a narrower type rounds these that coarsely too.
COMPUTED_IN_FLOAT32 = ("float32", "complex64", "float16")
# What these are judged as, where the target computes them in float32.
NARROWED = {"float64": "float32", "complex128": "complex64"}


def coarser(one: str | None, other: str | None) -> str | None:
    """Of two types that float32 may be computed in. None stands for float32 itself."""
    return max(one, other, key=lambda name: PRECISIONS[name or "float32"].step)


def _sample(values: np.ndarray, whole: int) -> np.ndarray:
    """A piece's share of a sample from `whole` elements. An odd stride does not keep to one column."""
    return values[:: whole // _SAMPLE | 1].copy()


def _each(function: Callable[..., np.ndarray], *arrays: Any) -> np.ndarray:
    """An elementwise function, with no temporary as large as the tensor."""
    result, start = np.empty(0), 0
    for piece in pieces(*arrays):
        part = function(*piece)
        result = result if start else np.empty(arrays[0].size, part.dtype)
        result[start : start + part.size] = part
        start += part.size
    return result.reshape(arrays[0].shape)


def typical_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median and the largest magnitude, both blind to zeros and to a huge value that fills a mask."""
    samples, largest, largest_plain = [np.empty(0)], 0.0, 0.0
    for (piece,) in pieces(values):
        sizes = magnitudes(piece)
        samples.append(_sample(sizes[sizes > 0], values.size))
        largest = max(largest, top := float(sizes.max()))
        largest_plain = max(largest_plain, top if top < _FILL else float(sizes[sizes < _FILL].max(initial=0)))
    distinct = np.unique(np.concatenate(samples))
    if not distinct.size:
        return 0.0, 0.0
    typical = float(distinct[(distinct.size - 1) // 2])
    return typical, max(largest_plain, min(largest, _FILL * typical))


class Evidence:
    """One tensor as eager computed it, and how far other runs of eager landed from that."""

    def __init__(self, eager: np.ndarray, dtype: str, computed_in: str | None = None) -> None:
        """A float32 tensor that is `computed_in` a half type may round like one, but not flush to zero."""
        self.eager = eager
        self.precision = PRECISIONS.get(dtype)
        if computed_in and dtype in COMPUTED_IN_FLOAT32 and coarser(dtype, computed_in) != dtype:
            self.precision = replace(
                PRECISIONS[computed_in], tiny=PRECISIONS[dtype].tiny, negligible=PRECISIONS[dtype].negligible
            )
        self.reference: np.ndarray | None = None
        self.lacks_reference = False
        self.shape_varies = False  # It depends on data, and on a near-tie there.
        self.spread: np.ndarray | None = None
        # The spread of the runs that only rounded differently, which says whether noise swamps the tensor.
        self._noise: np.ndarray | None = None

    @functools.cached_property
    def _sizes(self) -> tuple[float, float]:
        return typical_and_scale(self.eager)

    @property
    def scale(self) -> float:
        return self._sizes[1]

    def add_reference(self, values: np.ndarray | None) -> None:
        """The tensor from the float64 run, or None if there is none."""
        if values is not None and values.shape == self.eager.shape and not is_exact(values.dtype):
            self.reference = values
        else:
            self.lacks_reference = True

    def add_perturbed(self, values: np.ndarray, shifted: bool = False) -> None:
        """A `shifted` run moved all of an earlier tensor to the edge of its error, as rounding never does."""

        def widened(spread: np.ndarray | None) -> np.ndarray:
            old = 0.0 if spread is None else spread
            return _each(lambda a, b, known: np.maximum(distances(a, b), known), values, self.eager, old)

        if values.shape != self.eager.shape:
            self.shape_varies = True
            return
        are_one, self.spread = self._noise is self.spread, widened(self.spread)
        if not shifted:
            self._noise = self.spread if are_one else widened(self._noise)

    def add_rounded(self, values: np.ndarray) -> None:
        """A run with the program's own roundings. Drawn ones are larger, so this tells what noise swamps."""
        self.add_perturbed(values)
        if values.shape == self.eager.shape:
            self._noise = _each(distances, values, self.eager)

    def expectation(self, call_scale: float = 0.0) -> Expectation:
        """`call_scale` is how large the other tensors of the call are."""
        precision = self.precision
        if precision is None or not self.eager.size:
            return Expectation(self.eager, doubt=0.0 if self.spread is None else self.spread)
        typical, scale = self._sizes
        floor = precision.relative * (scale if self.lacks_reference else typical) + precision.tiny
        if self.reference is None and self.spread is None:
            return Expectation(self.eager, precision.relative, floor)
        with np.errstate(all="ignore"):
            return self._measured(precision, floor, call_scale)

    def _measured(self, precision: Precision, floor: float, call_scale: float) -> Expectation:
        values = self.eager
        allowed = 0.0 if self.spread is None else self._allowance(precision, values)
        unexplained: float | np.ndarray = 0.0
        if self.reference is not None and self._is_explained(precision, allowed, floor):
            values = self.reference
            allowed = self._allowance(precision, values)
        elif self.reference is not None and self.spread is not None:
            # The two runs differ by more than rounding, so eager is the truth. A result between them
            # cannot be judged. Nor can one that escaped an overflow by computing a half type in float32.
            unexplained = _each(distances, self.reference, self.eager)
            if self.eager.dtype.itemsize > 2:
                unexplained[np.isinf(unexplained)] = 0
        ceiling = max(CEILING * self.scale, precision.negligible * call_scale)
        limit = allowed + floor
        if np.max(allowed) <= ceiling:
            return Expectation(values, precision.relative, limit, limit + unexplained)
        return Expectation(
            values, precision.relative, self._capped(allowed, ceiling) + floor, limit + unexplained
        )

    def _is_explained(self, precision: Precision, allowed: float | np.ndarray, floor: float) -> bool:
        """Whether rounding accounts for the distance between eager and the float64 run."""
        for eager, reference, own in pieces(self.eager, self.reference, allowed):
            rest = distances(reference, eager) - precision.relative * magnitudes(eager)
            if not (rest < np.maximum(own, precision.plausible * self.scale) + floor).all():
                return False
        return True

    def _capped(self, allowed: float | np.ndarray, ceiling: float) -> float | np.ndarray:
        if self.spread is None:
            return np.minimum(allowed, ceiling)
        noise = signal = 0.0
        for eager, spread in pieces(self.eager, self.spread if self._noise is None else self._noise):
            noise += float(np.square(spread[np.isfinite(spread)] / self.scale).sum())
            signal += float(np.square(np.minimum(magnitudes(eager) / self.scale, 1)).sum())
        # One flipped ReLU can move a row of a weight's gradient far, and yet swamp nothing.
        reach = 2 if noise <= CEILING**2 * signal else 0

        def cap(eager: np.ndarray, spread: np.ndarray, own: Any) -> np.ndarray:
            ceilings = np.maximum(np.maximum(CEILING * magnitudes(eager), ceiling), reach * spread)
            return np.where(np.isfinite(spread), np.minimum(own, ceilings), 0)

        return _each(cap, self.eager, self.spread, allowed)

    def _allowance(self, precision: Precision, other: np.ndarray) -> float | np.ndarray:
        """A multiple of eager's largest error beyond what `relative` covers, by the spread and by `other`.

        The elements that jumped share their largest error. The rest share theirs.
        """

        def excess(eager: np.ndarray, other: np.ndarray, spread: Any) -> np.ndarray:
            moved = spread if known else np.maximum(distances(other, eager), spread)
            return moved - magnitudes(eager) * (precision.relative / MULTIPLE)

        known = other is self.eager
        arrays = self.eager, other, 0.0 if self.spread is None else self.spread
        bound = precision.plausible * self.scale
        largest = max(float(excess(*piece).max()) for piece in pieces(*arrays))
        if largest <= bound:
            return MULTIPLE * max(largest, 0.0)
        errors = _each(excess, *arrays)
        samples = [
            _sample(piece[(piece != 0) & np.isfinite(piece)], errors.size) for (piece,) in pieces(errors)
        ]
        if (live := np.sort(np.concatenate(samples))).size:
            bound = max(bound, _JUMP * float(live[live.size * 3 // 4]))
        if largest <= bound:
            return MULTIPLE * largest
        common = max(float(piece.max(where=piece <= bound, initial=0)) for (piece,) in pieces(errors))
        jump = max(float(piece.max(where=piece < np.inf, initial=0)) for (piece,) in pieces(errors))
        limits = np.array([common, jump, np.inf], errors.dtype) * MULTIPLE
        return _each(lambda error: limits[(error > bound).astype(np.int8) + np.isposinf(error)], errors)
