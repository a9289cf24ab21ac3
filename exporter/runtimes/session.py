"""The one way to call an entry function: arrays in and out, by manifest name. Needs no PyTorch.

The arrays have the model's shapes, and a complex tensor has a last axis of size 2. An argument may have the
model's dtype or the stored one. A result has the stored dtype.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from exporter.artifact import padding, storage
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Role, Signature, TensorSpec
from exporter.artifact.sizes import describe_shape
from exporter.errors import RuntimeFailure, UsageError

from .base import Executable, Handle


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
    """A compiled entry function with its weights, which stay in the runtime from call to call."""

    def __init__(self, artifact: Artifact, executable: Executable) -> None:
        self.signature = artifact.manifest.signature
        self._executable = executable
        self._weights = {
            spec.name: executable.put(artifact.weights[spec.name]) for spec in self.signature.weights
        }

    def run(self, call: Call, *, with_state: bool = False) -> dict[str, np.ndarray]:
        """The results, in order and in memory of their own.

        An update of a weight becomes that weight's value, and is among the results only if `with_state`.
        """
        handles = self._execute(call)
        updates = {name: spec for name, spec in self.signature.updates.items() if name in self._weights}
        self._weights |= {name: handles.pop(spec.name) for name, spec in updates.items()}
        results = self._fetch(handles, call)
        if with_state:
            results |= {spec.name: self._copy(spec, self._weights[name]) for name, spec in updates.items()}
        return {spec.name: results[spec.name] for spec in self.signature.outputs if spec.name in results}

    def read(self, weight: TensorSpec) -> np.ndarray:
        """A copy of the weight's present value."""
        return self._copy(weight, self._weights[weight.name])

    def write(self, weight: TensorSpec, array: np.ndarray) -> None:
        """Give the weight a copy of the array as its value."""
        array = storage.to_stored(weight, array)
        if array.dtype != weight.numpy_dtype:
            raise UsageError(f"{weight.name} is {array.dtype}, but the program takes {weight.model_dtype}")
        if array.shape != weight.shape:
            raise UsageError(
                f"{weight.name} has shape {list(weight.shape)}, and cannot be set to {list(array.shape)}"
            )
        self._weights[weight.name] = self._executable.put(np.array(array, order="C"))

    def stored_weights(self) -> dict[str, np.ndarray]:
        """The weights as an artifact stores them. The arrays are valid until the next call."""
        return {name: self._executable.get(handle) for name, handle in self._weights.items()}

    def _execute(self, call: Call) -> dict[str, Handle]:
        arguments = [
            self._executable.put(call.stored[spec.name])
            if spec.name in call.stored
            else self._weights[spec.name]
            for spec in self.signature.inputs
        ]
        names = (spec.name for spec in self.signature.outputs)
        return dict(zip(names, self._executable.run(arguments), strict=True))

    def _fetch(self, handles: Mapping[str, Handle], call: Call) -> dict[str, np.ndarray]:
        """Reads results out of the runtime, checks them, and cuts off their padding."""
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
        raise RuntimeFailure(
            f"the runtime gave {array.dtype}{list(array.shape)} for {spec.name}, not {expected}"
        )
    return np.array(array, order="C")
