"""ONNX Runtime on the CPU, with its default graph optimisations.

Options: `threads`; `optimization` (none, basic, extended or all); `custom_ops`, a shared library's path;
`int4_products` (float32 or int8), what the activations are in a product with int4 weights.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from exporter._support.scratch import ScratchFolder
from exporter._support.settings import Option, choice, parse_options
from exporter.artifact.contents import Artifact, Content
from exporter.artifact.dtypes import dtype_named
from exporter.artifact.folder import write_content
from exporter.errors import MissingKernel, RuntimeFailure

from .base import Executable, Runtime
from .half_kernels import with_float32_kernels
from .options import THREADS

_BFLOAT16 = 16  # The dtype's number in ONNX. ONNX Runtime's NumPy bridge does not know bfloat16.
_FATAL_ONLY = 4  # An error is raised anyway, and need not be logged too.
_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
}
_OPTIMIZATION = choice("optimization", _LEVELS)
# ONNX Runtime's own default is int8, which is not the model that was exported.
_ACCURACY_LEVELS = {"float32": "1", "int8": "4"}
_INT4_PRODUCTS = choice("int4_products", _ACCURACY_LEVELS)
_CUSTOM_OPS: Option[str | None] = Option("custom_ops", None, str)
# Data in memory is copied twice on its way in; a file is mapped.
_LARGEST_COPIED_BYTES = 32 << 20
_MOST_TINY_ELEMENTS = 1 << 14
_ALL_CORES = 0


class _OrtExecutable(Executable):
    thread_safe = True

    def __init__(self, session: ort.InferenceSession, artifact: Artifact) -> None:
        self._session = session
        self._inputs = [spec.name for spec in artifact.manifest.inputs]
        self._outputs = [spec.name for spec in artifact.manifest.outputs]
        # For each result that is written over an argument: that argument's name.
        self._bound = {spec.name: spec.of or "" for spec in artifact.manifest.outputs if spec.in_place}
        self._per_thread = threading.local()
        self.consumes_weights = self.overwrites_arrays = artifact.manifest.disposable_state

    def put(self, array: np.ndarray) -> ort.OrtValue:
        array = np.require(array, requirements=["C", "A"])
        if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # `name` alone is slow.
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
        return ort.OrtValue.ortvalue_from_numpy(array)

    def get(self, handle: ort.OrtValue) -> np.ndarray:
        if handle.element_type() != _BFLOAT16:
            return handle.numpy()
        array = np.empty(handle.shape(), dtype_named("bfloat16"))
        ctypes.memmove(array.ctypes.data, handle.data_ptr(), array.nbytes)
        return array

    def run(self, arguments: Sequence[ort.OrtValue]) -> list[ort.OrtValue]:
        feeds = dict(zip(self._inputs, arguments, strict=True))
        try:
            if self.overwrites_arrays:
                return self._run_bound(feeds)
            return self._session.run_with_ort_values(self._outputs, feeds)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise RuntimeFailure(f"onnxruntime failed: {error}") from error

    def _run_bound(self, feeds: Mapping[str, ort.OrtValue]) -> list[ort.OrtValue]:
        """Each thread keeps its binding, since from one step to the next few of the arguments change."""
        kept = vars(self._per_thread)
        binding, before = kept.pop("bound", None) or (self._session.io_binding(), dict[str, ort.OrtValue]())
        changed = {name for name, value in feeds.items() if before.get(name) is not value}
        for name in changed:
            binding.bind_ortvalue_input(name, feeds[name])
        for name in self._outputs:
            if name not in self._bound:
                binding.bind_output(name)  # Or the last result would be written over.
            elif self._bound[name] in changed:
                binding.bind_ortvalue_output(name, feeds[self._bound[name]])
        kept["bound"] = binding, feeds
        self._session.run_with_iobinding(binding)
        # The argument's own value keeps its array alive, and the binding's view of it does not.
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return [feeds[self._bound[name]] if name in self._bound else value for name, value in results]


class _NoResults(Executable):
    """Stands in for a graph without results, which ONNX Runtime refuses to load."""

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return []


def _is_tiny(artifact: Artifact) -> bool:
    """Whether starting a pool of threads would take longer than the work."""
    specs = (*artifact.manifest.inputs, *artifact.manifest.outputs)
    if not all(spec.is_static for spec in specs):
        return False
    module = artifact.manifest.module
    data = artifact.files.get(f"{module}.data")
    # Without a data file, any large weights are in the module.
    stored = _size(artifact.files[module]) / 16 if data is None else _size(data)
    return sum(math.prod(spec.static_shape) for spec in specs) + stored < _MOST_TINY_ELEMENTS


def _session_options(threads: int, optimization: str) -> ort.SessionOptions:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.graph_optimization_level = _LEVELS[optimization]
    settings.log_severity_level = _FATAL_ONLY
    # Idle threads would otherwise spin on after a run, and take the cores from the caller.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def _size(content: Content) -> float:
    """In bytes. Infinite for content that is not in memory, so that it is mapped from a file."""
    if isinstance(content, list):
        return sum(part.nbytes if isinstance(part, np.ndarray) else len(part) for part in content)
    return len(content) if isinstance(content, bytes) else math.inf


@contextlib.contextmanager
def _model_source(artifact: Artifact, settings: ort.SessionOptions) -> Iterator[bytes | str]:
    """The model's bytes or its path, to make a session from. A session keeps its map of a removed file."""
    module = artifact.manifest.module
    data_file = f"{module}.data"
    with contextlib.ExitStack() as stack:
        path = None
        if _size(artifact.files.get(data_file, b"")) > _LARGEST_COPIED_BYTES:
            with contextlib.suppress(OSError):  # With no room on disk, the data goes through memory.
                # Never the user's own file: the map would follow later writes to that.
                folder = stack.enter_context(ScratchFolder("onnx"))
                for name in (module, data_file):
                    write_content(artifact.files[name], folder / name)
                path = str(folder / module)
        if path is None and data_file in artifact.files:
            data = artifact.read(data_file)
            settings.add_external_initializers_from_files_in_memory([data_file], [data], [len(data)])
        yield path or artifact.read(module)


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    preload = ("onnxruntime",)
    keeps_files = False

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        given = parse_options(self.name, options, [THREADS, _OPTIMIZATION, _CUSTOM_OPS, _INT4_PRODUCTS])
        if (threads := given[THREADS]) is None:
            threads = 1 if _is_tiny(artifact) else _ALL_CORES
        settings = _session_options(threads, given[_OPTIMIZATION])
        level = _ACCURACY_LEVELS[given[_INT4_PRODUCTS]]
        settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", level)
        if not artifact.manifest.outputs:
            return _NoResults()
        artifact, notes = with_float32_kernels(artifact, self.name)
        with _model_source(artifact, settings) as model:
            try:
                if given[_CUSTOM_OPS] is not None:
                    settings.register_custom_ops_library(given[_CUSTOM_OPS])
                session = ort.InferenceSession(
                    model, settings, ["CPUExecutionProvider"], enable_fallback=False
                )
            except Exception as error:
                kind = MissingKernel if "Could not find an implementation" in str(error) else RuntimeFailure
                raise kind(f"onnxruntime cannot load the model: {error}") from error
        executable = _OrtExecutable(session, artifact)
        executable.notes = notes
        return executable


RUNTIME = OnnxRuntime()
