"""Computes in 32 bits what a target lacks for a narrower dtype."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType

from ..rewrite import Rewritten


def _wider(dtype: DType) -> DType:
    return DType.I32 if dtype.bits < 32 and not dtype.is_float else dtype.accumulator


def in_wider_dtype(node: ir.Node) -> Rewritten:
    """A rewrite rule."""
    if node.is_a("convert"):
        source, result = node.inputs[0], node.output.dtype
        steps = [
            dtype for dtype in (_wider(source.dtype), _wider(result)) if dtype not in (source.dtype, result)
        ]
        # A fraction that is not zero is true, though it truncates to zero.
        if not steps or (result is DType.BOOL and source.dtype.is_float and steps[0] is DType.I32):
            return None
        return ir.convert(ir.convert(source, steps[0]), result)
    if node.regions or node.is_a("bitcast", "custom_call", "constant"):
        return None
    if node.op.elementwise and not node.is_a("select") and node.inputs[0].dtype is DType.BOOL:
        return None
    kept = 1 if node.is_a("select") else 0
    operands = [
        *node.inputs[:kept],
        *(ir.convert(operand, _wider(operand.dtype)) for operand in node.inputs[kept:]),
    ]
    attrs = {key: _wider(attr) if isinstance(attr, DType) else attr for key, attr in node.attrs.items()}
    if operands == list(node.inputs) and not (node.is_a("iota") and attrs != node.attrs):
        return None
    if node.is_a("shift_right_logical"):
        operands[0] = operands[0] & (2**node.output.dtype.bits - 1)
    try:
        results = ir.as_values(node.op(*operands, **attrs))
    except ir.IRError:  # The operation takes only the narrow dtype, as `nonzero` takes only bool.
        return None
    return [ir.convert(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]
