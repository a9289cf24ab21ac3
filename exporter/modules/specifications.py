"""The operations that each format has, from the packages that define the formats."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from dataclasses import dataclass

_DIALECTS = {
    "stablehlo": "jaxlib.mlir.dialects.stablehlo",
    "tosa": "iree.compiler.dialects.tosa",
    "linalg": "iree.compiler.dialects.linalg",
}
# A generated property that gives one of these is an operand, a result or a region.
_NOT_AN_ATTRIBUTE = re.compile(r"Value|OpResult|OpOperand|Region")


@dataclass(frozen=True)
class Specified:
    attributes: tuple[str, ...]
    dtypes: tuple[str, ...] = ()  # Those that its data may have. Only ONNX's schemas say.


@functools.cache
def specification(format: str) -> dict[str, Specified]:
    """By the name that a module has for the operation. Empty for a format without a known list."""
    if format == "onnx":
        return _onnx_schemas()
    if format not in _DIALECTS:
        return {}
    classes = vars(importlib.import_module(_DIALECTS[format])).values()
    found = {
        name: Specified(_attributes(each))
        for each in classes
        if (name := str(getattr(each, "OPERATION_NAME", ""))).startswith(f"{format}.")
    }
    return {key: found[key] for key in sorted(found) if not key.endswith((".return", ".yield"))}


def _attributes(operation: type) -> tuple[str, ...]:
    properties = inspect.getmembers(operation, lambda member: isinstance(member, property))
    returns = {name: getattr(each.fget, "__annotations__", {}).get("return") for name, each in properties}
    return tuple(name for name, type in returns.items() if type and not _NOT_AN_ATTRIBUTE.search(str(type)))


def _onnx_schemas() -> dict[str, Specified]:
    import onnx

    from exporter.artifact.dtypes import STORED_DTYPES, dtype_named

    numbers = {name: onnx.helper.np_dtype_to_tensor_dtype(dtype_named(name)) for name in STORED_DTYPES}
    written = {name: f"tensor({onnx.TensorProto.DataType.Name(numbers[name]).lower()})" for name in numbers}
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain and not schema.deprecated:
            typed_by_result = schema.name in ("Where", "ConstantOfShape") or not schema.inputs
            allowed = (schema.outputs if typed_by_result else schema.inputs)[0].types
            dtypes = tuple(name for name in written if written[name] in allowed)
            found[schema.name] = Specified(tuple(sorted(schema.attributes)), dtypes)
    return found


def is_operation(module_file: str, name: str) -> bool:
    """False only where it is certain that nothing has this name."""
    if module_file.endswith(".onnx"):
        import onnx

        return "." in name or onnx.defs.has(name)
    from iree.compiler import ir

    from .mlir import context

    try:
        context().get_dialect_descriptor(name.partition(".")[0])
    except (ValueError, ir.MLIRError):
        return "." in name
    return bool(context().is_registered_operation(name))
