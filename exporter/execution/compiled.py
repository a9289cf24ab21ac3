"""A program on a runtime, called with torch tensors in the model's own structure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from exporter.artifact import padding, storage
from exporter.artifact import sizes as expressions
from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import CALLER_ROLES, Role, TensorSpec
from exporter.errors import RuntimeFailure, UsageError
from exporter.frontend import structure
from exporter.frontend.capture.draws import SEED_NAME, seed_tensor
from exporter.frontend.tensors import dtype_name, share_memory, to_array, to_tensor
from exporter.runtimes.base import Executable


def _stored(spec: TensorSpec, tensor: Any) -> np.ndarray:
    """A user's tensor as the entry function takes it."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_meta:
        raise UsageError(f"{spec.name} must be a dense tensor with data, not {type(tensor).__name__}")
    expected = spec.logical_dtype or spec.dtype
    if dtype_name(tensor.dtype) != expected:
        raise UsageError(f"{spec.name} is {dtype_name(tensor.dtype)}, but the program takes {expected}")
    return to_array(tensor)


class State(MutableMapping[str, torch.Tensor]):
    """The entry's own arguments by name. They live in the runtime, so reading one gives a copy."""

    def __init__(self, artifact: Artifact, executable: Executable) -> None:
        self._executable = executable
        self._specs = {spec.name: spec for spec in artifact.manifest.inputs if spec.role not in CALLER_ROLES}
        self._aliases = {alias: name for name, spec in self._specs.items() for alias in spec.aliases}
        self.handles = {name: executable.put(artifact.weights[name]) for name in self._specs}

    def arrays(self) -> dict[str, np.ndarray]:
        """The state as it is stored. The arrays are valid until the next call."""
        return {name: self._executable.get(handle) for name, handle in self.handles.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        spec = self._specs[self._aliases.get(name, name)]
        array = np.array(self._executable.get(self.handles[spec.name]))
        return to_tensor(storage.in_model_shape(spec, array), spec.logical_dtype)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            raise UsageError(f"the program has no state named {name!r}")
        spec = self._specs[name := self._aliases.get(name, name)]
        is_number = isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and not value.dim())
        if is_number and name == SEED_NAME:
            value = seed_tensor(int(value))
        elif is_number:
            value = torch.as_tensor(value, dtype=getattr(torch, spec.logical_dtype or spec.dtype))
        array = storage.to_stored(spec, _stored(spec, value))
        if array.shape != spec.shape:
            raise UsageError(f"{name} has shape {list(spec.shape)}, and cannot be set to {list(array.shape)}")
        self.handles[name] = self._executable.put(np.array(array, order="C"))

    def __delitem__(self, name: str) -> None:
        raise UsageError("the program needs all of its state")

    def __contains__(self, name: object) -> bool:
        return name in self._specs or name in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter((*self._specs, *self._aliases))

    def __len__(self) -> int:
        return len(self._specs) + len(self._aliases)


class CompiledProgram:
    """Updated buffers carry over to the next call, and an input that the model writes to is written back."""

    def __init__(self, artifact: Artifact, executable: Executable) -> None:
        self.manifest = artifact.manifest
        self.notes, self.precision = executable.notes, executable.precision
        self._files = artifact.files
        self._executable = executable
        self.state = State(artifact, executable)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return structure.unflatten(self.manifest.results, self._call(args, kwargs, {}))

    def run_named(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Every result of the entry function, updates too, for the caller's inputs by manifest name."""
        results = self._run(tensors)
        outputs = self.manifest.outputs
        return {
            it.name: results[it.name] if it.name in results else self.state[it.of or ""] for it in outputs
        }

    def _gradients_in(self, results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {it.of or "": results[it.name] for it in self.manifest.outputs if it.role == Role.GRADIENT}

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], extra: Mapping[str, Any]
    ) -> dict[str, Any]:
        arguments = self.manifest.arguments
        named = structure.name_arguments(arguments, args, kwargs)
        found = [it for key, tree in arguments["items"] for it in structure.match(tree, named[key], key)]
        tensors = {name: tensor for name, tensor, _ in found}
        written = [spec for spec in self.manifest.outputs if spec.role == Role.UPDATE and spec.of in tensors]
        for spec in written:
            for name, other in tensors.items():
                if not spec.rebinds and name != spec.of and share_memory(tensors[spec.of or ""], other):
                    raise UsageError(
                        f"the model writes to {spec.of}, so it must not share memory with {name}"
                    )
        results = self._run({**tensors, **extra})
        setters = {name: setter for name, _, setter in found}
        with torch.no_grad():
            for spec in written:
                replace = setters[spec.of or ""] if spec.rebinds else None
                (replace or tensors[spec.of or ""].copy_)(results[spec.name])
        return results

    def _run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The results that leave the runtime. A cotangent that is left out is all ones."""
        specs = [spec for spec in self.manifest.inputs if spec.role in CALLER_ROLES]
        if missing := [spec.name for spec in specs if spec.name not in tensors and spec.role == Role.INPUT]:
            raise UsageError(f"the call lacks {', '.join(missing)}")
        given = {spec.name: _stored(spec, tensors[spec.name]) for spec in specs if spec.name in tensors}
        arrays, sizes = padding.check_and_pad(self.manifest.signature, given)
        executable, handles = self._executable, self.state.handles
        outputs = executable.run(
            [
                executable.put(arrays[it.name]) if it.name in arrays else handles[it.name]
                for it in self.manifest.inputs
            ]
        )
        results = {}
        for spec, handle in zip(self.manifest.outputs, outputs, strict=True):
            if spec.role == Role.UPDATE and spec.of in handles:
                handles[spec.of] = handle
            else:
                results[spec.name] = _own(spec, executable.get(handle), sizes)
        results = padding.cut_results(self.manifest.signature, results, sizes, given)
        return {
            spec.name: to_tensor(np.asarray(results[spec.name], order="C"), spec.logical_dtype)
            for spec in self.manifest.outputs
            if spec.name in results
        }


def _own(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    """A checked copy, since a runtime may hand back an argument or reuse its memory."""
    known = [
        expressions.evaluate(it, sizes) if expressions.symbols_in(it) <= sizes.keys() else None
        for it in spec.shape
    ]
    fits = array.ndim == len(known) and all(
        it in (None, size) for it, size in zip(known, array.shape, strict=True)
    )
    if array.dtype != spec.numpy_dtype or not fits:
        expected = f"{spec.dtype}{expressions.describe_shape(spec.shape)}"
        raise RuntimeFailure(
            f"the runtime gave {array.dtype}{list(array.shape)} for {spec.name}, not {expected}"
        )
    return np.array(array, order="C")


class CompiledGradients(CompiledProgram):
    """A call gives the outputs, and the gradients by the name of their parameter or input."""

    def __call__(self, *args: Any, cotangents: Sequence[torch.Tensor] | None = None, **kwargs: Any) -> Any:
        names = [spec.name for spec in self.manifest.inputs if spec.role == Role.COTANGENT]
        given = [cotangents] if isinstance(cotangents, torch.Tensor) else cotangents
        if given is not None and len(given) != len(names):
            raise UsageError(
                f"the program takes {len(names)} cotangents, one for each floating output, not {len(given)}"
            )
        results = self._call(args, kwargs, dict(zip(names, given or (), strict=False)))
        return structure.unflatten(self.manifest.results, results), self._gradients_in(results)
