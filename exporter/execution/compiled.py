"""A program on a runtime, called in the model's own structure with torch tensors or NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from exporter.artifact import trees
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.runtimes.base import Executable
from exporter.runtimes.session import Call, Session, prepare_call
from exporter.runtimes.weight_store import WeightStore

from . import libraries
from .libraries import Tensor
from .state import State
from .written_inputs import WrittenInputs

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


class CompiledProgram:
    """An exported forward pass on a runtime. `Program.compile` makes one.

    Call it as the model was called at export. Each tensor may be a torch tensor or a NumPy array of the
    model's dtype. The results are NumPy arrays if all the inputs are, and otherwise torch tensors. Updated
    buffers carry over to the next call, and an input that the model writes to is written back.

    A call that is refused, fails or is interrupted changes all of these or none. Threads may share a program:
    where calls change anything, they take turns.

    Attributes:
        manifest: The program's manifest.
        state: The weights by name, which can be read and set.
        notes: The runtime's remarks on this compilation, one line each.
        precision: The half type that the runtime's options make it compute float32 in, or None.
    """

    def __init__(
        self,
        artifact: Artifact,
        executable: Executable,
        weights: WeightStore | None = None,
        state: State | None = None,
    ) -> None:
        self.manifest = artifact.manifest
        self.notes, self.precision = executable.notes, executable.precision
        self._signature = artifact.manifest.signature
        self._session = Session(artifact, executable, weights)
        self.state = State(self._session.weights) if state is None else state

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The model's result, in the model's own structure.

        Raises:
            UsageError: The program was not exported for these shapes, dtypes or constants.
            RuntimeFailure: The runtime failed, or gave results that do not fit the manifest.
        """
        return trees.unflatten(self.manifest.results, self._call(args, kwargs, {}))

    def run_named(self, tensors: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
        """Every result of the entry function by manifest name, updates too, for inputs by manifest name.

        The state advances as in a call, but no input is written back.
        """
        given = {
            spec.name: tensors[spec.name] for spec in self._signature.caller_inputs if spec.name in tensors
        }
        return self._as_tensors(self._session.run(self._prepare(given), with_state=True), given)

    def _call(
        self, args: Sequence[object], kwargs: Mapping[str, object], cotangents: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        tree, types = self.manifest.arguments, libraries.tensor_types()
        named = trees.name_arguments(tree, args, kwargs)
        with self._session.call_lock:
            leaves = [
                leaf for key, child in tree["items"] for leaf in trees.leaves(child, named[key], key, types)
            ]
            given = {**{leaf.name: leaf.tensor for leaf in leaves}, **cotangents}
            call = self._prepare(given)
            written = WrittenInputs(self._signature, leaves)
            arrays = self._session.run(call, write_inputs=written.write if written else None)
        return self._as_tensors(arrays, given)

    def _prepare(self, given: Mapping[str, Tensor]) -> Call:
        specs = [spec for spec in self._signature.caller_inputs if spec.name in given]
        arrays = {spec.name: libraries.to_session(spec, given[spec.name]) for spec in specs}
        call = prepare_call(self._signature, arrays)
        for spec in specs:
            if spec.strides is not None:
                libraries.library_of(given[spec.name]).require_layout(spec, given[spec.name], call.sizes)
        return call

    def _as_tensors(self, arrays: Mapping[str, np.ndarray], given: Mapping[str, Tensor]) -> dict[str, Any]:
        library = self.state._follow_call(libraries.common_library(given.values()))
        specs = (spec for spec in self._signature.outputs if spec.name in arrays)
        return {spec.name: library.from_session(spec, arrays[spec.name]) for spec in specs}

    def _gradients_in(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {spec.of or "": results[spec.name] for spec in self._signature.with_role(Role.GRADIENT)}


class CompiledGradients(CompiledProgram):
    """An exported forward and backward pass on a runtime. `Program.compile` makes one."""

    def __call__(
        self, *args: object, cotangents: Tensor | Sequence[Tensor] | None = None, **kwargs: object
    ) -> tuple[Any, dict[str, Tensor]]:
        """The model's result, and the gradients by the name of their parameter or input.

        Args:
            cotangents: The gradient of each floating-point output, in order. The default is all ones.
        """
        names = [spec.name for spec in self._signature.with_role(Role.COTANGENT)]
        given: dict[str, Tensor] = {}
        if cotangents is not None:
            listed: Any = [cotangents] if libraries.is_tensor(cotangents) else cotangents
            if len(listed) != len(names):
                raise UsageError(
                    f"the program takes {len(names)} cotangents, one for each floating output, "
                    f"not {len(listed)}"
                )
            given = dict(zip(names, listed, strict=True))
        results = self._call(args, kwargs, given)
        return trees.unflatten(self.manifest.results, results), self._gradients_in(results)
