"""StableHLO on XLA's CPU back end, through jaxlib. A program with a mesh goes to `xla_mesh`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exporter._support.settings import parse_options
from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeFailure

from .base import Executable, Handle, Runtime
from .options import THREADS
from .refinement import Module, PerShape, bytecode, parse, summary
from .xla_client import compilation_errors, cpu_client
from .xla_kernels import lay_out_kernels
from .xla_layouts import keep_channels_last
from .xla_vectors import split_vector_products

# By default XLA takes liberties with floating point that change results by more than rounding.
_DEFAULT_FLAGS: dict[str, bool | int | str] = {
    # XLA would drop a conversion to a half type when the next operation widens the value again.
    "xla_allow_excess_precision": False,
    # algsimp would rewrite x / 41 as x * (1 / 41), log(exp(x)) as x, and NaN * False as 0.
    "xla_disable_hlo_passes": "algsimp,reshape-mover",  # reshape-mover converges only with algsimp.
    # The library that XLA would use for large reductions loses NaN in a maximum or a minimum.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}

# This pass reshapes a cache with a batch of one. XLA then repeats the write inside that reshape, on a copy.
_CACHE_FLAGS = {
    "xla_disable_hlo_passes": f"{_DEFAULT_FLAGS['xla_disable_hlo_passes']},batch-dot-simplification"
}


def _flag(text: str) -> bool | int | str:
    return {"true": True, "false": False}.get(text.lower(), int(text) if text.lstrip("-").isdigit() else text)


def compiler_flags(options: Mapping[str, str]) -> dict[str, bool | int | str]:
    return _DEFAULT_FLAGS | {name: _flag(text) for name, text in options.items() if name.startswith("xla_")}


def _may_update_in_place(artifact: Artifact) -> bool:
    """Whether nothing can undo a call once XLA has begun to write the updates over the old weights."""
    signature = artifact.manifest.signature
    return artifact.manifest.disposable_state or (
        bool(signature.updates)
        and not signature.can_refuse_results
        and not any(spec.name in signature.updates for spec in signature.caller_inputs)
        and b"custom_call" not in artifact.read(artifact.manifest.module)  # A kernel can report an error.
    )


@dataclass
class _Compilation:
    executable: Any
    # The arguments that it takes with their axes in another order.
    orders: Mapping[int, tuple[int, ...]]
    # What a run allocates, in bytes. None until one has succeeded.
    working_memory: int | None = None

    def will_succeed(self) -> bool:
        """A module that has run before can fail only for want of memory."""
        if self.working_memory is None:
            return False
        try:
            np.empty(self.working_memory, np.uint8)  # No page is touched, so this takes microseconds.
        except MemoryError:
            return False
        return True

    def note_success(self) -> None:
        if self.working_memory is None:
            sizes = self.executable.get_compiled_memory_stats()
            new_outputs = max(sizes.output_size_in_bytes - sizes.alias_size_in_bytes, 0)
            self.working_memory = sizes.temp_size_in_bytes + new_outputs


class _XlaExecutable(Executable):
    thread_safe = True

    def __init__(
        self, artifact: Artifact, threads: int | None, flags: Mapping[str, bool | int | str]
    ) -> None:
        import jax
        from jaxlib import xla_client

        self._jax, self._xla = jax, xla_client
        self._client = cpu_client(threads)
        self._devices = self._client.local_devices()
        self._sharding = jax.sharding.SingleDeviceSharding(self._devices[0])
        self._options = xla_client.CompileOptions()
        self._options.env_option_overrides = list(flags.items())
        signature = artifact.manifest.signature
        self._updated = [at for at, spec in enumerate(signature.inputs) if spec.name in signature.updates]
        self.consumes_weights = _may_update_in_place(artifact)
        self._is_disposable = artifact.manifest.disposable_state
        fixed = {spec.name for spec in signature.weights} - signature.updates.keys()
        self._has_convolutions = b"stablehlo.convolution" in artifact.read(artifact.manifest.module)
        self._fixed = [at for at, spec in enumerate(signature.inputs) if spec.name in fixed]
        # For each transposed argument: the last handle that it was given as, and that one's transpose.
        self._transposed: dict[int, tuple[Handle, Handle]] = {}
        self._compiled = PerShape(artifact, self._compile, XlaRuntime.name, aliasing=self.consumes_weights)
        self.notes = self._compiled.notes

    def _compile(self, module: bytes | Module) -> _Compilation:
        orders = {}
        if self._has_convolutions:
            module = parse(module) if isinstance(module, bytes) else module
            orders = lay_out_kernels(module, self._fixed)
            keep_channels_last(module)
        if self._is_disposable:
            module = parse(module) if isinstance(module, bytes) else module
            split_vector_products(module, self._fixed)
        code = module if isinstance(module, bytes) else bytecode(module)
        with compilation_errors():
            return _Compilation(self._client.compile_and_load(code, self._devices, self._options), orders)

    def put(self, array: np.ndarray) -> Handle:
        described = self._jax.core.ShapedArray(array.shape, array.dtype)
        return self._xla.batched_device_put(
            described, self._sharding, [array], self._devices, enable_x64=True
        )

    def _laid_out(self, place: int, handle: Handle, order: tuple[int, ...]) -> Handle:
        known = self._transposed.get(place)
        if known is None or known[0] is not handle:
            transposed = np.ascontiguousarray(np.asarray(handle).transpose(order))
            known = self._transposed[place] = handle, self.put(transposed)
        return known[1]

    def run(self, arguments: Sequence[Handle]) -> list[Handle]:
        compiled, arguments = self._compiled(arguments), list(arguments)
        for place, order in compiled.orders.items():
            arguments[place] = self._laid_out(place, arguments[place], order)
        in_place = self._is_disposable or (self.consumes_weights and compiled.will_succeed())
        # XLA copies a donated buffer, and does not consume it, while NumPy has a view of it.
        views = [] if in_place else [np.asarray(arguments[at]) for at in self._updated]
        try:
            results = [result.block_until_ready() for result in compiled.executable.execute(arguments)]
        except self._jax.errors.JaxRuntimeError as error:
            raise RuntimeFailure(f"XLA could not run the module: {summary(error)}") from None
        del views
        if self.consumes_weights:
            compiled.note_success()
        return results


class XlaRuntime(Runtime):
    """Options: `threads`, and XLA's own flags, whose names start with `xla_`."""

    name = "xla"
    preload = ("jax", "jaxlib.mlir.dialects.stablehlo")

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        given = parse_options(self.name, options, [THREADS], flag_prefix="xla_")
        flags = {**_CACHE_FLAGS, **given.flags} if artifact.manifest.disposable_state else given.flags
        if artifact.manifest.mesh:
            from .xla_mesh import MeshExecutable

            return MeshExecutable(
                artifact, given[THREADS], compiler_flags(flags), _may_update_in_place(artifact)
            )
        return _XlaExecutable(artifact, given[THREADS], compiler_flags(flags))


RUNTIME = XlaRuntime()
