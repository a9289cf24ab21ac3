"""Runtimes: each compiles an artifact's text and runs it on arrays. Each is imported only when used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, TypeAlias

from exporter.errors import RuntimeUnavailable, UsageError

if TYPE_CHECKING:
    from .base import Runtime, VendorRuntime

__all__ = ["BUILT_IN", "RUNTIME_PRECISIONS", "RuntimeSpec", "get_runtime", "runtimes_for"]

RuntimeSpec: TypeAlias = "str | Runtime | VendorRuntime | type[VendorRuntime] | None"

# Each is a module here that defines RUNTIME, with the targets that it runs. A target's first is its default.
BUILT_IN = {
    "xla": ("stablehlo",),
    "interpreter": ("stablehlo",),
    "iree": ("stablehlo", "linalg", "tosa"),
    "onnxruntime": ("onnx",),
    "onnx-reference": ("onnx",),
    "openvino": ("onnx",),
    "tosa-reference": ("tosa",),
    "tpu-interpreter": ("tpu-top",),
    "tpu-simulator": ("tpu-top",),
}
# What a runtime may compute float32 in: from the names that users give to those of `Executable.precision`.
RUNTIME_PRECISIONS = {"tf32": "tf32", "bf16": "bfloat16", "f16": "float16"}


def runtimes_for(target: str) -> list[str]:
    return [name for name, targets in BUILT_IN.items() if target in targets]


def get_runtime(spec: RuntimeSpec, target: str) -> Runtime:
    """The runtime for a built-in name, an entry point, "package.module:object", or a vendor's object.

    None means the target's default. For a vendor's target, that is the entry point with the target's name.
    """
    from .base import Runtime
    from .plugin import PluginRuntime, entry_points

    if isinstance(spec, Runtime):
        return spec
    fitting = runtimes_for(target)
    if spec is None:
        if not fitting and target not in entry_points():
            raise RuntimeUnavailable(
                f"no built-in runtime runs the target {target!r}; name a vendor's runtime"
            )
        spec = fitting[0] if fitting else target
    if not isinstance(spec, str) or ":" in spec:
        return PluginRuntime(spec)
    if spec in fitting:
        try:
            return importlib.import_module(f"{__name__}.{spec.replace('-', '_')}").RUNTIME
        except ImportError as error:
            raise RuntimeUnavailable(f"the runtime {spec} cannot start: {error}") from error
    if spec in BUILT_IN:
        problem = f"the runtime {spec} runs {', '.join(BUILT_IN[spec])}, not {target}"
    elif spec in (installed := entry_points()):
        return PluginRuntime(installed[spec], name=spec)
    else:
        problem, fitting = f"unknown runtime {spec!r}", [*fitting, *installed]
    raise UsageError(f"{problem}; for {target} use {', '.join([*fitting, 'or package.module:object'])}")
