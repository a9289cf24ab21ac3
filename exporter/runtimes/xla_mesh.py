"""A sharded program on several of XLA's devices. XLA partitions it, and puts the collectives in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxlib import xla_client

from exporter.artifact.contents import Artifact
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.mesh import describe_mesh
from exporter.errors import RuntimeFailure, RuntimeUnavailable

from .base import Executable, Handle
from .refinement import summary, without_aliasing
from .xla_client import compilation_errors, cpu_client

MOST_SIMULATED = 256  # Each takes several threads.


@dataclass(eq=False)
class _Pending:
    """An array that goes to the devices when a call first says how it is split, and then stays there."""

    array: Any


def _devices_for(count: int, threads: int | None) -> tuple[list[Any], str]:
    own = jax.devices()
    if len(own) >= count and (jax.process_count() == 1 or len(own) == count):
        processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
        return own[:count], f"{count} of jax's {own[0].platform} devices{processes}"
    if jax.process_count() > 1:
        raise RuntimeUnavailable(f"the mesh has {count} devices, but the processes have {len(own)} together")
    if count > MOST_SIMULATED:
        raise RuntimeUnavailable(
            f"the mesh has {count} devices, jax has {len(own)}, and {MOST_SIMULATED} can be simulated"
        )
    return cpu_client(
        threads, count
    ).local_devices(), f"{count} simulated CPU devices, since jax has {len(own)}"


class MeshExecutable(Executable):
    """Among several processes, each makes the same calls with the same whole inputs."""

    def __init__(
        self, artifact: Artifact, threads: int | None, flags: Mapping[str, object], in_place: bool
    ) -> None:
        manifest = artifact.manifest
        assert manifest.mesh
        sizes = tuple(manifest.mesh.values())
        self._devices, where = _devices_for(math.prod(sizes), threads)
        self._mesh = jax.sharding.Mesh(np.array(self._devices).reshape(sizes), tuple(manifest.mesh))
        self._arguments = [self._sharding_of(spec) for spec in manifest.inputs]
        self._results = [self._sharding_of(spec) for spec in manifest.outputs]
        self.consumes_weights = in_place
        text = artifact.read(manifest.module)
        self.compiled = self._compile(text if in_place else without_aliasing(text), flags)
        self.notes = (f"xla runs the mesh {describe_mesh(manifest.mesh)} on {where}",)

    def _sharding_of(self, spec: TensorSpec) -> Any:
        axes = (each or None for each in spec.sharding)
        return jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec(*axes))

    def _compile(self, text: bytes, flags: Mapping[str, object]) -> Any:
        options = xla_client.CompileOptions()
        options.num_partitions = len(self._devices)
        options.device_assignment = xla_client.DeviceAssignment.create(
            np.array([[each.id for each in self._devices]])
        )
        options.env_option_overrides = list(flags.items())
        options.executable_build_options.use_spmd_partitioning = True
        options.executable_build_options.use_shardy_partitioner = True
        with compilation_errors():
            return self._devices[0].client.compile_and_load(text, self._devices, options)

    def put(self, array: np.ndarray) -> Handle:
        return _Pending(array)

    def get(self, handle: Handle) -> np.ndarray:
        array = handle.array if isinstance(handle, _Pending) else handle
        if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        with jax.enable_x64(True):
            return np.asarray(multihost_utils.process_allgather(array, tiled=True))

    def _placed(self, handle: Handle, sharding: Any) -> Any:
        if not isinstance(handle, _Pending):
            return handle
        if not isinstance(whole := handle.array, jax.Array):
            slices = sharding.addressable_devices_indices_map(whole.shape)
            # Copies, so that the devices do not follow later writes to a mapped file.
            parts = [np.array(whole[index], order="C") for index in slices.values()]
            described = jax.core.ShapedArray(whole.shape, whole.dtype)
            handle.array = xla_client.batched_device_put(
                described, sharding, parts, list(slices), enable_x64=True
            )
        return handle.array

    def run(self, arguments: Sequence[Handle]) -> list[Handle]:
        try:
            placed = [self._placed(*pair) for pair in zip(arguments, self._arguments, strict=True)]
            results = self.compiled.execute_sharded(placed).disassemble_into_single_device_arrays()
            with jax.enable_x64(True):
                return [
                    _joined(*pair).block_until_ready() for pair in zip(results, self._results, strict=True)
                ]
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeFailure(f"XLA could not run the module: {summary(error)}") from None


def _joined(parts: list[Any], sharding: Any) -> Any:
    shape = list(parts[0].shape)
    for place, axes in enumerate(sharding.spec):
        shape[place] *= math.prod(
            sharding.mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes or ())
        )
    return jax.make_array_from_single_device_arrays(tuple(shape), sharding, parts)
