"""The table of rules: each IR operation's ONNX form, and the opsets and dtypes that the form is valid for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from exporter import ir
from exporter.ir import DType
from exporter.targets.rules import Condition, Function, Rule, RuleTable, data_type

from .departures import MISSING_KERNELS
from .opsets import OLDEST, dtypes_of

ALL = frozenset(DType)
HALVES = frozenset({DType.F16, DType.BF16})
SINGLE = frozenset({DType.F32})
FLOATS = frozenset({DType.F32, DType.F64})
WIDE = FLOATS | {DType.I32, DType.I64}
ORDERED = WIDE | {DType.I8, DType.U8}
NUMBERS = ORDERED | {DType.I16}
INTEGERS = NUMBERS - FLOATS
# For an operator with a float attribute, which is a float32 and would round a float64's.
AT_MOST_SINGLE = SINGLE | HALVES

# Computing in the wider type and casting back gives what the IR asks for: one rounding, or wrapping.
_WIDER = {
    **dict.fromkeys(HALVES, DType.F32),
    **dict.fromkeys((DType.BOOL, DType.U8, DType.I8, DType.I16), DType.I32),
}


@dataclass(frozen=True)
class OnnxRule(Rule):
    """`emit` is called as `emit(builder, *operands, **attributes)`."""

    # The operator whose schema says which opsets and dtypes the rule has. Empty for all.
    operator: str = ""
    # The dtypes that ONNX Runtime has the operator for. Half types are the runtime's own business.
    kernels: Collection[DType] = ALL
    # The first opset for a node, where the schema alone does not say.
    since: Callable[[ir.Node], int] = lambda node: OLDEST

    def takes(self, dtype: DType, opset: int) -> bool:
        if (self.dtypes is not None and dtype not in self.dtypes) or (
            self.operator and dtype not in dtypes_of(self.operator, opset)
        ):
            return False
        return dtype.is_half or dtype in self.kernels or not MISSING_KERNELS.applies()


class OnnxRules(RuleTable):
    def rule(
        self,
        name: str,
        operator: str = "",
        kernels: Collection[DType] = ALL,
        *,
        dtypes: Collection[DType] | None = None,
        since: Callable[[ir.Node], int] = lambda node: OLDEST,
        when: Condition | None = None,
        broadcasts: bool = False,
    ) -> Callable[[Function], Function]:
        def register(emit: Function) -> Function:
            self[name] = OnnxRule(emit, dtypes, when, broadcasts, operator, kernels, since)
            return emit

        return register

    def computes_at(self, node: ir.Node, opset: int) -> DType | None:
        """The node's dtype or the wider one, whichever its rule has first."""
        rule, dtype = self[node.op.name], data_type(node)
        assert isinstance(rule, OnnxRule)
        return next((each for each in (dtype, _WIDER.get(dtype)) if each and rule.takes(each, opset)), None)

    def supports_at(self, node: ir.Node, opset: int) -> bool:
        rule = self.get(node.op.name)
        if not isinstance(rule, OnnxRule) or rule.since(node) > opset or not self.computes_at(node, opset):
            return False
        return rule.when is None or rule.when(node)


RULES = OnnxRules()
rule = RULES.rule
