"""StableHLO, linalg and TOSA on IREE's CPU back end."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exporter._support import processes
from exporter._support.settings import Option, parse_options
from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeCrash, RuntimeFailure, RuntimeUnavailable, UsageError

from .base import Executable, Runtime, require_one_device
from .own_process import is_isolated
from .refinement import Module, PerShape, summary, without_aliasing

_ONE_THREAD = Option("threads", False, lambda text: text == "1")
_INPUT_TYPES = {"stablehlo": "stablehlo", "tosa": "tosa"}
_DEFAULT_FLAGS = {
    "iree-hal-target-device": "local",
    "iree-hal-local-target-device-backends": "llvm-cpu",
    "iree-llvmcpu-target-cpu": "host",
    "iree-input-demote-f64-to-f32": "false",
    # Around scf's regions IREE 3.14 reuses the memory of dynamic tensors too early.
    "iree-preprocessing-pass-pipeline": "builtin.module(util.func(convert-scf-to-cf))",
    "iree-llvmcpu-skip-intermediate-roundings": "false",
    "iree-llvmcpu-enable-ukernels": "none",  # Only data tiling uses them, and linking is slow.
}


def compiler_arguments(target: str, text: bytes, options: Mapping[str, str]) -> list[str]:
    given = {name.lstrip("-"): value for name, value in options.items() if name != _ONE_THREAD.name}
    flags = {**_DEFAULT_FLAGS, "iree-input-type": _INPUT_TYPES.get(target, "none"), **given}
    if b"f64" in text:  # float64 functions come from the C library, which needs the system's linker.
        flags = {"iree-llvmcpu-link-embedded": "false", **flags}
    return [f"--{name}={value}" if value else f"--{name}" for name, value in flags.items()]


def _compile_here(text: bytes, flags: Sequence[str]) -> bytes | None:
    """Compiles in this process. None means to use iree-compile, which has more flags and reports errors."""
    from iree.compiler import api

    with api.Session() as session, session.invocation() as invocation, api.Output.open_membuffer() as output:
        try:
            session.set_flags(*flags)
        except ValueError:
            return None
        if not (invocation.parse_source(api.Source.wrap_buffer(session, text)) and invocation.execute()):
            return None
        invocation.output_vm_bytecode(output)
        return bytes(output.map_memory())


def _compile(text: bytes, flags: Sequence[str]) -> bytes:
    """The compiler can crash, so it runs in this process only if this process is an isolated one."""
    from iree.compiler.tools.binaries import find_tool

    if is_isolated() and (binary := _compile_here(text, flags)):
        return binary
    finished = processes.run([find_tool("iree-compile"), "-", *flags], stdin=text, separate_stdout=True)
    message = summary(finished.log)
    if finished.status is None or finished.status < 0:
        raise RuntimeCrash(f"IREE's compiler crashed: {message}")
    if "Unknown command line argument" in message:
        raise UsageError(message)
    if finished.status:
        raise RuntimeFailure(f"IREE could not compile the module: {message}")
    return finished.stdout


@functools.cache
def _device(driver: str) -> Any:
    import iree.runtime as rt

    return rt.Config(driver)


@dataclass
class _Buffer:
    view: Any
    dtype: np.dtype

    @property
    def shape(self) -> list[int]:
        return self.view.shape


class _IreeExecutable(Executable):
    def __init__(self, artifact: Artifact, flags: Mapping[str, str], driver: str) -> None:
        import iree.runtime as rt

        manifest = artifact.manifest
        self._rt, self._config = rt, _device(driver)
        self._unsigned = manifest.target == "stablehlo"
        self._dtypes = [spec.numpy_dtype for spec in manifest.outputs]
        self._target, self._flags = manifest.target, flags
        if manifest.target == "stablehlo":  # IREE lacks some of StableHLO's dynamic operations.
            self._loaded: Any = PerShape(artifact, self._load, "iree")
            self.notes = self._loaded.notes
        else:
            loaded = self._load(artifact.read(manifest.module))
            self._loaded = lambda _: loaded

    def _load(self, source: bytes | Module) -> tuple[Any, Any]:
        rt, config = self._rt, self._config
        text = source if isinstance(source, bytes) else source.operation.get_asm(binary=True)
        if b"stablehlo.custom_call" in text:
            raise RuntimeUnavailable("IREE has no kernels for custom calls")
        # IREE would write an update over its argument while others still read the old value.
        binary = _compile(without_aliasing(text), compiler_arguments(self._target, text, self._flags))
        try:
            module = rt.VmModule.copy_buffer(config.vm_instance, binary)
            context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, module])
        except (RuntimeError, ValueError, IndexError) as error:
            raise RuntimeFailure(f"IREE could not load the compiled module: {summary(error)}") from None
        return context, module.lookup_function("main")

    def put(self, array: np.ndarray) -> _Buffer:
        rt, device, dtype = self._rt, self._config.device, array.dtype
        if dtype.kind == "b":
            name = "BOOL_8"
        elif dtype.kind in "iu":
            name = f"{'UINT' if dtype.kind == 'u' and self._unsigned else 'INT'}_{dtype.itemsize * 8}"
        else:
            name = "BFLOAT_16" if dtype.name == "bfloat16" else f"FLOAT_{dtype.itemsize * 8}"
        data = array.ravel().view(np.uint8) if array.size else np.zeros(1, np.uint8)
        buffer = device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
            device,
            data,
        )
        return _Buffer(rt.HalBufferView(buffer, array.shape, getattr(rt.HalElementType, name)), dtype)

    def get(self, handle: _Buffer) -> np.ndarray:
        if 0 in handle.shape:
            return np.empty(handle.shape, handle.dtype)
        bits = handle.view.map().asarray(handle.shape, np.dtype(f"u{handle.dtype.itemsize}"))
        return np.asarray(bits & 1 != 0) if handle.dtype == bool else bits.copy().view(handle.dtype)

    def run(self, arguments: Sequence[_Buffer]) -> list[_Buffer]:
        rt = self._rt
        context, function = self._loaded(arguments)
        inputs, outputs = rt.VmVariantList(len(arguments)), rt.VmVariantList(len(self._dtypes))
        for argument in arguments:
            inputs.push_ref(argument.view)
        try:
            context.invoke(function, inputs, outputs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise RuntimeFailure(f"IREE could not run the module: {summary(error)}") from None
        return [
            _Buffer(outputs.get_as_object(index, rt.HalBufferView), dtype)
            for index, dtype in enumerate(self._dtypes)
        ]


class IreeRuntime(Runtime):
    """Options: `threads` (1, or else all), and any flag of `iree-compile`."""

    name = "iree"
    preload = ("iree.runtime", "iree.compiler.tools.binaries")

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        require_one_device(artifact, self.name)
        given = parse_options(self.name, options, [_ONE_THREAD], flag_prefix="")
        return _IreeExecutable(artifact, given.flags, "local-sync" if given[_ONE_THREAD] else "local-task")


RUNTIME = IreeRuntime()
