"""What the ONNX specification allows at each opset."""

from __future__ import annotations

import functools

import onnx
import onnx_ir

from exporter._support.settings import Option
from exporter.ir import DType

OLDEST, DEFAULT, NEWEST = 17, 23, onnx.defs.onnx_opset_version()
# Without a stated opset, a model that needs one of these operators gets the opset that introduced it.
LATER_OPERATORS = {"BitCast": 26}


def _opset(text: str) -> int:
    if not OLDEST <= int(text) <= NEWEST:
        raise ValueError(text)
    return int(text)


OPSET: Option[int | None] = Option("opset", None, _opset, f"a number from {OLDEST} to {NEWEST}")


def lowest_ir_version(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


@functools.cache
def element_type(dtype: DType) -> onnx_ir.DataType:
    return onnx_ir.DataType.from_numpy(dtype.numpy)


@functools.cache
def dtypes_of(op_type: str, opset: int) -> frozenset[DType]:
    """Those that the operator's data may have. Empty if the opset lacks the operator."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return frozenset()
    allowed = schema.inputs[op_type == "Where"].types
    return frozenset(dtype for dtype in DType if f"tensor({element_type(dtype).name.lower()})" in allowed)
