"""Weights in a runtime's own form, which stay there from call to call and which sessions may share."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from exporter.artifact import storage
from exporter.artifact.call_checks import check_values
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.weights import own_copy
from exporter.errors import UsageError

from .base import Executable, Handle


class WeightStore:
    """The handles suit every executable that the same runtime has loaded with the same options.

    Attributes:
        state: The names of the weights that calls update.
        lock: While a thread holds it, no other changes the weights.
        advanced: Whether a weight that calls update has been given a new value.
        written: The weights that the caller has set.
        lost: Whether a call has failed after it began to update the state in place.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        arrays: Mapping[str, np.ndarray],
        executable: Executable,
        state: Collection[str],
    ) -> None:
        self.specs, self._executable = specs, executable
        self.state = frozenset(state).intersection(spec.name for spec in specs)
        for spec in specs:
            check_values(spec, arrays[spec.name], {})
        self._handles = {spec.name: self._put(spec.name, arrays[spec.name]) for spec in specs}
        self.lock = threading.RLock()
        self.advanced = self.lost = False
        self.written: set[str] = set()

    def _put(self, name: str, array: np.ndarray) -> Handle:
        is_overwritten = self._executable.overwrites_arrays and name in self.state
        return self._executable.put(own_copy(array) if is_overwritten else array)

    @property
    def handles(self) -> Mapping[str, Handle]:
        if self.lost:
            raise UsageError("a call failed while it updated the cache in place; call reset() to start again")
        return self._handles

    def commit(self, values: Mapping[str, Handle]) -> None:
        self.advanced |= not self.state.isdisjoint(values)
        self._handles |= values

    def reset(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Gives all the state these values."""
        with self.lock:
            self._handles |= {name: self._put(name, arrays[name]) for name in self.state}
            self.advanced = self.lost = False

    def with_own_state(self, arrays: Mapping[str, np.ndarray]) -> WeightStore:
        """A store with the same read-only weights, whose state starts from these values."""
        with self.lock:
            other = copy.copy(self)
            other._handles, other.lock, other.written = dict(self._handles), threading.RLock(), set()
        other.reset(arrays)
        return other

    def read(self, weight: TensorSpec) -> np.ndarray:
        """A copy of the weight's present value."""
        with self.lock:
            return storage.in_model_shape(weight, np.array(self._executable.get(self.handles[weight.name])))

    def write(self, weight: TensorSpec, array: np.ndarray) -> None:
        """Give the weight a copy of the array as its value."""
        array = storage.to_stored(weight, array)
        if array.dtype != weight.numpy_dtype:
            raise UsageError(f"{weight.name} is {array.dtype}, but the program takes {weight.model_dtype}")
        if array.shape != weight.shape:
            raise UsageError(
                f"{weight.name} has shape {list(weight.shape)}, and cannot be set to {list(array.shape)}"
            )
        self.write_stored({weight.name: array})

    def write_stored(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Gives all these weights copies of the arrays, which are as an artifact stores them, or none."""
        for weight in self.specs:
            if weight.name in arrays:
                check_values(weight, arrays[weight.name], {})
        with self.lock:
            self.commit({name: self._executable.put(np.array(x, order="C")) for name, x in arrays.items()})
            self.written.update(arrays)

    def stored(self) -> dict[str, np.ndarray]:
        """The weights as an artifact stores them. The arrays are valid until the next call."""
        with self.lock:
            return {name: self._executable.get(handle) for name, handle in self.handles.items()}
