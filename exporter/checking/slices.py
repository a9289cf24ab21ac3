"""Judges each row, column and channel of a tensor at its own scale, and an update by the change it makes.

The limits of single elements follow the whole tensor. They are too wide for a column of scores beside
coordinates, and for an update that is small beside its weight. Sums over a slice average the noise out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .compare import INCONCLUSIVE, PASS, WRONG, Comparison, computable
from .tolerance import PRECISIONS, Evidence, Precision

# How many roundings of the stored value an element may be off by.
_ROUNDINGS = 2
# Fewer elements may all stay still by chance: of those that were due to move, and of the confirmed ones.
_FEWEST_DUE, _FEWEST_CONFIRMED = 16, 4
# An element is still if it moves by less than this share of eager's move.
_STILL = 1 / 64
# The weight of the distance between eager and its float64 run, as a sample of the noise.
_REFERENCE_WEIGHT = 2
# Drawn roundings are over twice as large as real ones, so half of their gain is still a wide margin.
_WHOLE_NOISE = 0.5
_BLOCK = 1 << 16
_HUGE = 1e150  # Stands for a NaN or an infinity in a noisy run. Its square is finite.


class _Block(NamedTuple):
    """Some rows of the tensor, in float64 and with zero where eager is not finite."""

    signal: np.ndarray  # Eager's values, less those from before an update.
    confirmed: np.ndarray  # The signal where the float64 run agrees with it, and otherwise zero.
    rounding: np.ndarray
    error: np.ndarray
    is_due: np.ndarray  # Whether the float64 run moves the element too, and in the same direction.

    @property
    def is_still(self) -> np.ndarray:
        return self.is_due & (np.abs(self.signal + self.error) < _STILL * np.abs(self.signal))


def _dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one * other.conj()).real if np.iscomplexobj(one) else one * other


class Slices:
    """One tensor of the program. Each statistic has an entry for the whole, then for each index of each axis.

    A slice must be near eager's in two ways: by the norm of its error, and by its gain, which is the part
    of the error that lies along eager's slice. Noise has next to no gain; a lost update has a gain of -1.
    An update must also not stall, which shows where it is too small or too noisy for either sum.
    """

    def __init__(
        self,
        actual: np.ndarray,
        evidence: Evidence,
        before: np.ndarray | None,
        share: float,
        whole_gain: float | None = None,
    ) -> None:
        """`before` is what an update replaces. An error under `share` of a slice needs no explanation.

        `whole_gain` is a smaller share for the gain of the whole tensor, in which noise averages out best.
        """
        self._whole_gain = whole_gain
        assert evidence.precision
        self._actual, self._evidence, self._before, self._share = actual, evidence, before, share
        self._precision: Precision = evidence.precision
        self._is_half = evidence.eager.dtype.itemsize < 4
        self._axes = [axis for axis, size in enumerate(actual.shape) if size > 1]
        self._shape = [actual.shape[axis] for axis in self._axes] or [1]
        self._norm_noise = np.zeros(1 + sum(self._shape))
        self._gain_noise = np.zeros_like(self._norm_noise)
        self._noise_stalls = np.zeros(self._norm_noise.shape, bool)
        self._measure()

    def add_reference(self) -> None:
        """Take note of the float64 run, once the evidence has it."""
        self._measure()
        if (reference := self._evidence.reference) is not None:
            with np.errstate(all="ignore"):
                stored = reference.astype(self._evidence.eager.dtype, copy=False)
            distance = self.add_noise(stored, _REFERENCE_WEIGHT)
            # Eager's own slice is noise there, as in a gradient that is mathematically zero.
            self._is_noise = distance > np.where(self._size > 0, self._size / 2, np.inf)

    def add_noise(self, values: np.ndarray, weight: float) -> np.ndarray:
        """Allow `weight` times the error of an eager run that rounded differently. Gives its norms."""
        if values.shape != self._actual.shape:
            return np.zeros_like(self._size)

        def terms(block: _Block) -> Iterable[np.ndarray]:
            return _dot(block.error, block.error), _dot(block.error, block.confirmed), block.is_still

        squares, gain, still = self._sums(values, terms)
        self._noise_stalls |= (still > self._due / 2) | (gain < -self._confirmed / 2)
        self._norm_noise = np.fmax(self._norm_noise, weight * np.sqrt(squares))
        self._gain_noise = np.fmax(self._gain_noise, weight * np.abs(gain))
        return np.sqrt(squares)

    @property
    def is_stalled(self) -> bool:
        """Whether the program left all of an updated tensor about as it was."""
        return bool(self._stalled[0])

    def judge(self) -> Comparison:
        with np.errstate(all="ignore"):
            norm_limit = self._share * self._size + self._norm_slack + self._norm_noise
            gain_limit = self._share * self._confirmed + self._gain_slack + self._gain_noise
            if self._whole_gain is not None:
                noise = self._gain_noise[0] * _WHOLE_NOISE
                gain_limit[0] = self._whole_gain * self._confirmed[0] + self._gain_slack[0] + noise
            by_norm = (self._error > norm_limit) & ~self._is_noise
            by_gain = (np.abs(self._gain) > gain_limit) & ~self._is_noise
        if (missed := by_norm | by_gain | (self._stalled & ~self._noise_stalls)).any():
            at = 0 if missed[0] else int(np.where(missed, self._error / self._counts**0.5, -1).argmax())
            return self._comparison(WRONG, at, norm_limit[at] if by_norm[at] else None)
        if self.is_stalled and self._due[0] >= _FEWEST_CONFIRMED:
            return self._comparison(INCONCLUSIVE, 0)
        return Comparison(PASS)

    def _measure(self) -> None:
        def terms(block: _Block) -> Iterable[np.ndarray]:
            slack = block.rounding * np.abs(block.confirmed)
            yield from (_dot(part, part) for part in block[:4])
            yield _dot(block.error, block.confirmed)
            # A half type's roundings are independent. A wider type's can share the rounding of a scalar.
            yield slack * slack if self._is_half else slack
            if self._before is not None:
                yield from (block.is_due, block.is_still, block.confirmed != 0)

        signal, self._confirmed, rounding, error, self._gain, slack, *update = self._sums(self._actual, terms)
        self._size, self._error = np.sqrt(signal), np.sqrt(error)
        self._counts = self._actual.size / np.repeat([1, *self._shape], [1, *self._shape])
        # Another algorithm leaves a trace of the other slices in one that eager finds to be zero.
        trace = min(self._precision.relative, PRECISIONS["float32"].relative) * self._evidence.scale
        self._norm_slack = _ROUNDINGS * np.sqrt(rounding) + (signal == 0) * trace * np.sqrt(self._counts)
        self._gain_slack = _ROUNDINGS * (np.sqrt(slack) if self._is_half else slack)
        self._is_noise = np.zeros(signal.shape, bool)
        self._due, still, confirmed = update or [np.zeros_like(signal)] * 3
        is_telling = (self._due >= _FEWEST_DUE) | (confirmed >= _FEWEST_CONFIRMED)
        is_telling[0] |= confirmed[0] > 0
        self._stalled = is_telling & (still >= self._due * (1 - 1 / _FEWEST_DUE))

    def _sums(self, values: np.ndarray, terms: Callable[[_Block], Iterable[np.ndarray]]) -> list[np.ndarray]:
        """Each term summed over each slice, with no temporary much larger than a row."""
        arrays = [
            None if array is None else array.reshape(self._shape)
            for array in (values, self._evidence.eager, self._before, self._evidence.reference)
        ]
        axes, starts = range(len(self._shape)), np.cumsum([1, *self._shape])
        rows = max(1, _BLOCK // math.prod(self._shape[1:]))
        totals: list[np.ndarray] = []
        with np.errstate(all="ignore"):
            for first in range(0, self._shape[0], rows):
                block = self._block(*(_wide(array, first, rows) for array in arrays))
                for index, term in enumerate(terms(block)):
                    if not first:
                        totals.append(np.zeros(starts[-1]))
                    for axis in axes:
                        sums = term.sum(tuple(other for other in axes if other != axis))
                        start = starts[axis] + (0 if axis else first)
                        totals[index][start : start + sums.size] += sums
                    totals[index][0] += sums.sum()
        return totals

    def _block(self, *arrays: np.ndarray | None) -> _Block:
        values, eager, before, reference = arrays
        assert values is not None and eager is not None
        signal, error, size = eager if before is None else eager - before, values - eager, np.abs(eager)
        size = size if before is None else np.maximum(size, np.abs(before))
        if not np.isfinite(signal.sum() + error.sum()):
            finite, error = np.isfinite(signal), np.where(np.isfinite(error), error, _HUGE)
            signal, error, size = (np.where(finite, part, 0) for part in (signal, error, size))
        rounding, change = self._precision.step * size + self._precision.tiny, np.abs(signal)
        # A half type moves by single roundings, and only the float64 run tells whether one was due.
        trusts_steps = self._is_half and not self._evidence.lacks_reference
        is_confirmed = is_due = change > _ROUNDINGS * (self._precision.tiny if trusts_steps else rounding)
        if reference is not None:
            is_confirmed = is_due & (np.abs(reference - eager) <= change / 4)
            if before is not None:
                stored = reference.astype(self._evidence.eager.dtype).astype(reference.dtype)
                is_due = is_confirmed | (is_due & (_dot(stored - before, signal) > _STILL * change * change))
        return _Block(signal, signal * is_confirmed, rounding, error, is_due)

    def _comparison(self, verdict: str, at: int, limit: float | None = None) -> Comparison:
        limit = self._share * self._size[at] if limit is None else limit
        return Comparison(verdict, float(self._error[at]), float(limit), self._describe(at))

    def _describe(self, at: int) -> str:
        place, index = "", at - 1
        for axis, size in zip(self._axes, self._shape, strict=False):
            if 0 <= index < size:
                indices = [str(index) if each == axis else ":" for each in range(self._actual.ndim)]
                place = f" at [{', '.join(indices)}]"
            index -= size
        subject = f"the {'values' if self._before is None else 'change'}{place}"
        if self._stalled[at]:
            return f"{subject} is missing: eager's has the norm {self._size[at]:.3g}"
        return (
            f"the error in {subject} has the norm {self._error[at]:.3g}, beside eager's {self._size[at]:.3g}"
        )


def _wide(array: np.ndarray | None, first: int, rows: int) -> np.ndarray | None:
    if array is None:
        return None
    part = computable(array[first : first + rows])
    return part.astype(np.result_type(part.dtype, np.float64))
