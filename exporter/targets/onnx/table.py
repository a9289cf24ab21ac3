"""The table of rules: for each IR operation, its ONNX form and the dtypes that ONNX Runtime has it for."""

from __future__ import annotations

from exporter.ir import DType
from exporter.targets.rules import RuleTable

ALL = frozenset(DType)
SINGLE = frozenset({DType.F32})
FLOATS = frozenset({DType.F32, DType.F64})
WIDE = FLOATS | {DType.I32, DType.I64}
ORDERED = WIDE | {DType.I8, DType.U8}
NUMBERS = ORDERED | {DType.I16}
INTEGERS = NUMBERS - FLOATS

# Computing in the wider type and casting back gives what the IR asks for: one rounding, or wrapping.
_WIDER = {
    **dict.fromkeys((DType.F16, DType.BF16), DType.F32),
    **dict.fromkeys((DType.BOOL, DType.U8, DType.I8, DType.I16), DType.I32),
}

# A rule is called as `rule(builder, *operands, **attributes)`.
RULES = RuleTable(wider=_WIDER)
