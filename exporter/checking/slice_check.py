"""Gathers the evidence that the slices of tensors are judged by, and only for slices that are in doubt."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from exporter._support.progress import announce
from exporter.artifact.manifest import Role

from .calls import Calls, Key, Observed, Tensors, as_array
from .compare import INCONCLUSIVE, PASS, WRONG, Comparison
from .slices import Slices
from .tolerance import Evidence

# A slice is in doubt when its error is over both this share of it and this many roundings.
_LEAST_SHARE = 2**-7
_ROUNDINGS = 16


class SliceCheck:
    """`add_reference` puts the float64 run into the evidence."""

    def __init__(
        self, calls: Calls, evidence: Mapping[Key, Evidence], add_reference: Callable[[], None]
    ) -> None:
        self._calls, self._evidence, self._add_reference = calls, evidence, add_reference
        self._share = max(_LEAST_SHARE, _ROUNDINGS * calls.coarsest_step)
        # Sixteen roundings of bfloat16 would hide a runtime that scales a result by a tenth.
        self._whole_gain = _LEAST_SHARE if calls.computed_in != calls.manifest.precision else None

    def doubts(self, key: Key, actual: np.ndarray) -> bool:
        return self._in_doubt(key, actual) is not None

    def judge(self, actuals: Mapping[Key, np.ndarray], found: dict[Key, Comparison]) -> None:
        """Lower the verdict of each tensor that has a slice whose error eager's own does not explain."""
        doubted: dict[Key, Slices] = {}
        for key, actual in actuals.items():
            slices = None if found[key].verdict == WRONG else self._in_doubt(key, actual)
            # Noise that swamps a tensor swamps its slices too, but never holds a whole weight still.
            if slices and (found[key].verdict == PASS or slices.is_stalled):
                doubted[key] = slices
        if not doubted:
            return
        self._add_reference()
        for slices in doubted.values():
            slices.add_reference()
        is_measured = False
        for mode, multiple in self._calls.rough_arithmetics():
            if not (missed := {key: each for key, each in doubted.items() if each.judge().verdict == WRONG}):
                break
            announce(f"measuring eager's own error in the slices of {len(missed)} tensors")
            with contextlib.suppress(Exception):  # For example, a moved value leaves an operator's domain.
                self._calls.run_rough(functools.partial(_add_noise, missed, multiple), mode)
                is_measured = True
        for key, slices in doubted.items():
            comparison = slices.judge()
            if comparison.verdict != PASS:
                verdict = comparison.verdict if is_measured else INCONCLUSIVE
                found[key] = dataclasses.replace(comparison, verdict=verdict)

    def _in_doubt(self, key: Key, actual: np.ndarray) -> Slices | None:
        evidence = self._evidence[key]
        if not evidence.precision or not actual.size or actual.shape != evidence.eager.shape:
            return None
        before = self._before(key, actual)
        slices = Slices(
            actual, evidence, before, self._share, None if before is not None else self._whole_gain
        )
        return None if slices.judge().verdict == PASS else slices

    def _before(self, key: Key, actual: np.ndarray) -> np.ndarray | None:
        """What an updated tensor held before the calls. An optimizer's new state has no such values."""
        if key.role is not Role.UPDATE:
            return None
        tensor = self._calls.inputs[key.call].get(key.name, self._start.get(key.name))
        before = None if tensor is None else as_array(tensor)
        return before if before is not None and before.shape == actual.shape else None

    @functools.cached_property
    def _start(self) -> Tensors:
        return self._calls.starting_state()


def _add_noise(doubted: Mapping[Key, Slices], multiple: float, observed: Observed) -> None:
    for key in observed.tensors.keys() & doubted.keys():
        doubted[key].add_noise(as_array(observed.tensors[key]), multiple)
