"""The one way to call an entry function: arrays in and out, by manifest name. Needs no PyTorch.

The arrays have the model's shapes, and a complex tensor has a last axis of size 2. An argument may have the
model's dtype or the stored one. A result has the stored dtype.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from exporter._support.interrupts import deferred_interrupts
from exporter.artifact import padding, storage
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Role, Signature, TensorSpec
from exporter.artifact.sizes import describe_shape
from exporter.errors import RuntimeFailure, UsageError, WrongShape

from .base import Executable, Handle
from .weight_store import WeightStore

Results: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    """The arguments of one call, checked against the signature."""

    given: Mapping[str, np.ndarray]
    # As the entry function takes them: narrowed, padded, and with ones for cotangents that were left out.
    stored: Mapping[str, np.ndarray]
    # The value of each symbol that the arguments' shapes settle.
    sizes: Mapping[str, int]


def prepare_call(signature: Signature, given: Mapping[str, np.ndarray]) -> Call:
    """Raises UsageError unless the program is valid for these arrays. This needs no runtime.

    An array with the name of a weight takes the weight's place in this call.
    """
    required = (spec.name for spec in signature.caller_inputs if spec.role == Role.INPUT)
    if missing := [name for name in required if name not in given]:
        raise UsageError(f"the call lacks {', '.join(missing)}")
    return Call(given, *padding.check_and_pad(signature, given))


class Session:
    """A compiled entry function with its weights, which stay in the runtime from call to call.

    A call is a transaction: however it ends, the weights are wholly those before it or wholly those after.
    Only disposable state, such as a generator's cache, is lost when a call fails.

    Attributes:
        weights: The weights, which the sessions of one module's entries share.
        call_lock: What a call holds: the weights' lock, or nothing where calls cannot disturb one another.
    """

    def __init__(
        self, artifact: Artifact, executable: Executable, weights: WeightStore | None = None
    ) -> None:
        self.signature = signature = artifact.manifest.signature
        self._executable, self._is_disposable = executable, artifact.manifest.disposable_state
        self.weights = weights or WeightStore(
            signature.weights, artifact.weights, executable, signature.updates
        )
        own = {spec.name for spec in signature.weights}
        self._updates = {name: spec for name, spec in signature.updates.items() if name in own}
        concurrent = executable.thread_safe and not signature.updates and not self.weights.state
        self.call_lock = contextlib.nullcontext() if concurrent else self.weights.lock

    def run(
        self, call: Call, *, with_state: bool = False, write_inputs: Callable[[Results], None] | None = None
    ) -> Results:
        """The results, in order and in memory of their own.

        An update of a weight becomes that weight's value, and is among the results only if `with_state`.
        `write_inputs` gets the accepted results, to change the caller's tensors together with the weights.
        """
        # Between a run that consumes the weights and the commit, only the results hold the state.
        consumes = self._executable.consumes_weights
        with self.call_lock, deferred_interrupts() if consumes else contextlib.nullcontext():
            arguments = self._arguments(call)
            self.weights.lost = self._is_disposable
            names = (spec.name for spec in self.signature.outputs)
            handles = dict(zip(names, self._executable.run(arguments), strict=True))
            state = {name: handles.pop(spec.name) for name, spec in self._updates.items()}
            try:
                results = self._accept(handles, call)
                for name, spec in self._updates.items() if with_state else ():
                    results[spec.name] = self._copy(spec, state[name])
            except MemoryError:
                if consumes:
                    self.weights.commit(state)
                raise
            if state or write_inputs:
                with contextlib.nullcontext() if consumes else deferred_interrupts():
                    if write_inputs:
                        write_inputs(results)
                    self.weights.commit(state)
            self.weights.lost = False
        return {spec.name: results[spec.name] for spec in self.signature.outputs if spec.name in results}

    def _arguments(self, call: Call) -> list[Handle]:
        weights = self.weights.handles
        return [
            self._executable.put(call.stored[spec.name]) if spec.name in call.stored else weights[spec.name]
            for spec in self.signature.inputs
        ]

    def _accept(self, handles: Mapping[str, Handle], call: Call) -> Results:
        """Reads results out of the runtime, checks them, and cuts off their padding.

        Every verdict on a call's results belongs here: an error refuses the call, and no state changes.
        """
        arrays = {
            spec.name: _checked_copy(spec, self._executable.get(handles[spec.name]), call.sizes)
            for spec in self.signature.outputs
            if spec.name in handles
        }
        cut = padding.cut_results(self.signature, arrays, call.sizes, call.given)
        return {name: np.asarray(array, order="C") for name, array in cut.items()}

    def _copy(self, spec: TensorSpec, handle: Handle) -> np.ndarray:
        return storage.in_model_shape(spec, np.array(self._executable.get(handle)))


def _checked_copy(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    """A copy, since a runtime may hand back an argument or reuse its memory."""
    if array.dtype != spec.numpy_dtype or not spec.admits(array.shape, sizes):
        expected = f"{spec.dtype}{describe_shape(spec.shape)}"
        kind = WrongShape if array.dtype == spec.numpy_dtype else RuntimeFailure
        raise kind(f"the runtime gave {array.dtype}{list(array.shape)} for {spec.name}, not {expected}")
    return np.array(array, order="C")
