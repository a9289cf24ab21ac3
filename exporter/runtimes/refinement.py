"""StableHLO with dynamic sizes, made static for the shapes of one call."""

from __future__ import annotations

import functools
import io
import itertools
import re
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from exporter.artifact.contents import Artifact
from exporter.errors import Recompiled, RuntimeFailure

from .base import Handle

# Classes of jaxlib's MLIR bindings, which are imported on first use and have no usable stubs.
Module: TypeAlias = Any
Operation: TypeAlias = Any
Compiled = TypeVar("Compiled")
Shapes = tuple[tuple[int, ...], ...]

_KEPT_COMPILATIONS = 32
_ALIASING = re.compile(rb", tf\.aliasing_output = \d+ : i32(?=\})")
_REFINE = (
    "func.func(stablehlo-legalize-composite-to-call),inline{{default-pipeline=}},symbol-dce,"
    "stablehlo-refine-arguments{{types='{types}'}},stablehlo-refine-shapes,"
    "func.func(stablehlo-canonicalize-dynamism)"
)


def parse(text: bytes) -> Module:
    """The module, in a context of jaxlib's own bindings, which have StableHLO's passes and interpreter."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import sdy, stablehlo

    context = ir.Context()
    context.append_dialect_registry(_dialects())
    context.enable_multithreading(False)
    stablehlo.register_dialect(context)
    sdy.register_dialect(context)
    try:
        return ir.Module.parse(text, context)
    except ir.MLIRError as error:
        raise RuntimeFailure(f"the module is not valid StableHLO: {summary(error)}") from None


@functools.cache
def _dialects() -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import stablehlo

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    stablehlo.register_stablehlo_passes()
    return registry


def without_aliasing(text: bytes) -> bytes:
    """The module without the marks that let a runtime write an update over its argument."""
    return _ALIASING.sub(b"", text)


def summary(error: object) -> str:
    """The start of a compiler's error, which may quote whole operations with their constants."""
    return "\n".join(line[:400] for line in str(error).strip().splitlines()[:8])


def main_function(module: Module) -> Operation:
    return next(
        function for function in module.body.operations if function.attributes["sym_name"].value == "main"
    )


def find_operations(module: Module, *names: str) -> list[Operation]:
    from jaxlib.mlir import ir

    wanted, found = {f"stablehlo.{name}" for name in names}, []

    def visit(operation: Operation) -> Any:
        if operation.name in wanted:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def run_passes(module: Module, pipeline: str) -> None:
    from jaxlib.mlir import ir, passmanager

    try:
        passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)
    except ir.MLIRError as error:
        raise RuntimeFailure(f"StableHLO's passes failed on the module: {summary(error)}") from None


def refine(text: bytes, shapes: Shapes) -> Module:
    module = parse(text)
    arguments = main_function(module).regions[0].blocks[0].arguments
    types = ",".join(
        f"tensor<{''.join(f'{size}x' for size in shape)}{argument.type.element_type}>"
        for shape, argument in zip(shapes, arguments, strict=True)
    )
    run_passes(module, _REFINE.format(types=types))
    # One run of the pass can leave a result's shape dynamic.
    if any("?" in str(result) for result in _result_types(module)):
        run_passes(module, "stablehlo-refine-shapes")
    return module


def _result_types(module: Module) -> Any:
    return main_function(module).attributes["function_type"].value.results


def bytecode(module: Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


class PerShape(Generic[Compiled]):
    """Compiles a static module at once, and a dynamic one for each call's shapes, keeping the latest.

    `compile` gets the artifact's text, or a refined module.
    """

    def __init__(
        self,
        artifact: Artifact,
        compile: Callable[[bytes | Module], Compiled],
        runtime: str,
        *,
        aliasing: bool = True,
    ) -> None:
        manifest = artifact.manifest
        text = artifact.read(manifest.module)
        if not aliasing:
            text = without_aliasing(text)
        self._static: Compiled | None = None
        self.notes: tuple[str, ...] = ()
        if all(spec.is_static for spec in manifest.inputs):
            self._static = compile(text)
        else:
            self.notes = (f"{runtime} compiles the program again for each new set of sizes",)
            counter = itertools.count()

            def compile_for(shapes: Shapes) -> Compiled:
                start, compiled = time.perf_counter(), compile(refine(text, shapes))
                if next(counter):
                    _warn_of_recompiling(artifact, runtime, shapes, time.perf_counter() - start)
                return compiled

            self._refined = functools.lru_cache(_KEPT_COMPILATIONS)(compile_for)

    def __call__(self, arguments: Sequence[Handle]) -> Compiled:
        if self._static is not None:
            return self._static
        return self._refined(tuple(tuple(argument.shape) for argument in arguments))


def _warn_of_recompiling(artifact: Artifact, runtime: str, shapes: Shapes, seconds: float) -> None:
    signature = artifact.manifest.signature
    given = dict(zip((spec.name for spec in artifact.manifest.inputs), shapes, strict=True))
    sizes = ", ".join(f"{name}={size}" for name, size in signature.sizes_from(given).items())
    message = f"{runtime} compiled the program again, for {sizes}, in {seconds:.2f} s"
    warnings.warn(f"{message}. Pad the inputs to a few sizes to avoid this.", Recompiled, stacklevel=1)
