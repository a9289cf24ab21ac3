"""Operations that belong to one target, for the last rewrite before it emits."""

from __future__ import annotations

from exporter import ir
from exporter.ir import Trait
from exporter.passes.rewrite import Rewritten

# For each primitive reduction, how it combines two elements.
REDUCTIONS = {name: op.combine for name, op in ir.OPS.items() if Trait.REDUCTION in op.traits and op.combine}


def identity(combine: str, dtype: ir.DType) -> float:
    return dtype.identity(combine)


class NativeOp(ir.Op):
    """An internal operation whose nodes are given their type, or their types, as the attribute `result`."""

    def __init__(self, name: str, elementwise: bool = False) -> None:
        traits = [Trait.ELEMENTWISE] if elementwise else []
        super().__init__(name, lambda *operands, result, **attrs: result, traits=traits, internal=True)


def widened(node: ir.Node) -> Rewritten:
    """The node computed in float32 where it has half types, and rounded once."""
    wide = node.op(*(ir.convert(value, value.dtype.accumulator) for value in node.inputs), **node.attrs)
    return [ir.convert(new, old.dtype) for new, old in zip(ir.as_values(wide), node.outputs, strict=True)]
