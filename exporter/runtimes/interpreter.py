"""StableHLO on the reference interpreter that comes with its specification. Exact, and very slow."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporter._support.settings import Option, parse_options
from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeFailure, RuntimeUnavailable

from .base import Executable, Runtime, require_one_device
from .isolated import IsolatedRuntime
from .options import THREADS
from .refinement import Module, Operation, PerShape, find_operations, main_function, parse, summary

# In operations on single elements, each of which takes one to a few microseconds.
MAX_WORK = Option("max_work", 20_000_000, lambda text: int(float(text)), "a number")


def _elements(value: Any) -> int:
    return math.prod(value.type.shape)


def _work(operation: Operation) -> int:
    """About how many elements the interpreter will visit. A loop counts as one iteration."""
    from jaxlib.mlir.dialects import stablehlo

    name, attributes = operation.name, operation.attributes
    if name == "stablehlo.custom_call":
        raise RuntimeUnavailable(
            f"the interpreter cannot run the custom call {attributes['call_target_name']}"
        )
    if name == "stablehlo.dot_general":
        axes = stablehlo.DotDimensionNumbers(attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
        return _elements(operation.result) * math.prod(
            operation.operands[0].type.shape[axis] for axis in axes
        )
    if name == "stablehlo.convolution":
        axis = stablehlo.ConvDimensionNumbers(attributes["dimension_numbers"]).kernel_output_feature_dimension
        kernel = operation.operands[1]
        return _elements(operation.result) * _elements(kernel) // max(kernel.type.shape[axis], 1)
    if name == "stablehlo.reduce_window":
        return _elements(operation.results[0]) * math.prod(attributes["window_dimensions"])
    if name in ("stablehlo.reduce", "stablehlo.scatter", "stablehlo.sort"):
        count = max(map(_elements, operation.operands))
        return count * (count.bit_length() if name == "stablehlo.sort" else 2)
    inner = [child.operation for region in operation.regions for block in region for child in block]
    return sum(map(_elements, operation.results)) + sum(map(_work, inner))


def _avoid_known_faults(module: Module) -> None:
    """Rewrites the operations that the interpreter runs wrongly into equivalent ones that it runs well."""
    from jaxlib.mlir import ir

    def convert(operation: Operation, index: int) -> None:
        value = operation.operands[index]
        type = ir.RankedTensorType.get(value.type.shape, operation.result.type.element_type)
        operation.operands[index] = ir.Operation.create("stablehlo.convert", [type], [value]).result

    def replace_with_zeros(operation: Operation) -> None:
        type = operation.result.type
        zero = "0" if isinstance(type.element_type, ir.IntegerType) else "0.0"
        attributes = {"value": ir.Attribute.parse(f"dense<{zero}> : {type}")}
        zeros = ir.Operation.create("stablehlo.constant", [type], attributes=attributes)
        operation.result.replace_all_uses_with(zeros.result)
        operation.erase()

    with module.context, ir.Location.unknown():
        for operation in find_operations(module, "scatter", "dot_general", "convolution"):
            with ir.InsertionPoint(operation):
                if operation.name == "stablehlo.scatter":
                    # The interpreter scatters into the operand itself, and a conversion makes a copy.
                    convert(operation, 0)
                elif not all(map(_elements, operation.operands)):
                    # The interpreter aborts on an empty operand.
                    replace_with_zeros(operation)
                elif operation.name == "stablehlo.convolution":
                    # The interpreter accumulates in the operands' type, and not in the result's.
                    convert(operation, 0)
                    convert(operation, 1)


def _return_bits_of_bfloat16(module: Module) -> None:
    """The bindings cannot read bfloat16 elements."""
    from jaxlib.mlir import ir

    function = main_function(module)
    block = function.regions[0].blocks[0]
    end = block.operations[len(block.operations) - 1]
    with module.context, ir.Location.unknown(), ir.InsertionPoint(end):
        for index, value in enumerate(list(end.operands)):
            if isinstance(value.type.element_type, ir.BF16Type):
                bits = ir.RankedTensorType.get(value.type.shape, ir.IntegerType.get_unsigned(16))
                end.operands[index] = ir.Operation.create("stablehlo.bitcast_convert", [bits], [value]).result
        signature = ir.FunctionType.get(
            [argument.type for argument in block.arguments], [result.type for result in end.operands]
        )
        function.attributes["function_type"] = ir.TypeAttr.get(signature)


class _InterpreterExecutable(Executable):
    def __init__(self, artifact: Artifact, max_work: int) -> None:
        self._dtypes = [spec.numpy_dtype for spec in artifact.manifest.outputs]
        self._max_work = max_work
        self._modules = PerShape(artifact, self._prepare, "interpreter")

    def _prepare(self, source: bytes | Module) -> Module:
        module = parse(source) if isinstance(source, bytes) else source
        if (work := _work(module.operation)) > self._max_work:
            raise RuntimeUnavailable(
                f"the program is too large for the interpreter: about {work:,} steps, where the limit is "
                f"{self._max_work:,}. Use the runtime xla or smaller inputs, or raise the option max_work."
            )
        _avoid_known_faults(module)
        _return_bits_of_bfloat16(module)
        return module

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        from jaxlib.mlir import ir
        from jaxlib.mlir.dialects import stablehlo

        def attribute(array: np.ndarray, type: Any) -> Any:
            if array.size == 0:
                return ir.Attribute.parse(f"dense<> : {type}")
            if array.dtype == bool:
                return ir.DenseElementsAttr.get(np.array(array, order="C"))
            return ir.DenseElementsAttr.get(array.ravel().view(f"u{array.itemsize}"), type=type)

        module = self._modules(arguments)
        types = [argument.type for argument in main_function(module).regions[0].blocks[0].arguments]
        with module.context, ir.Location.unknown():
            try:
                results = stablehlo.eval_module(module, list(map(attribute, arguments, types)))
            except (ValueError, ir.MLIRError) as error:
                raise RuntimeFailure(f"the interpreter could not run the module: {summary(error)}") from None
        return [
            np.empty(result.type.shape, dtype) if 0 in result.type.shape else np.array(result).view(dtype)
            for result, dtype in zip(results, self._dtypes, strict=True)
        ]


class InterpreterRuntime(Runtime):
    """Option: `max_work`. It always runs on one thread."""

    name = "interpreter"
    preload = ("jaxlib.mlir.dialects.stablehlo",)

    def load(self, artifact: Artifact, options: Mapping[str, str]) -> Executable:
        require_one_device(artifact, self.name)
        return _InterpreterExecutable(
            artifact, parse_options(self.name, options, [THREADS, MAX_WORK])[MAX_WORK]
        )


# The interpreter aborts its process on what it cannot run, such as an integer division by zero.
RUNTIME = IsolatedRuntime(InterpreterRuntime())
