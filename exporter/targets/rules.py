"""The rule table that every target uses. A target supports a node when a table has a rule that applies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from exporter import ir

# Takes the target's context, the operands by position and the attributes by name.
Translation: TypeAlias = Callable[..., Any]
Condition: TypeAlias = Callable[[ir.Node], bool]
Function = TypeVar("Function", bound=Translation)


@dataclass(frozen=True)
class Rule:
    """How one operation is translated, and for which nodes."""

    emit: Translation
    # The allowed values of `data_type(node)`. None allows every dtype.
    dtypes: Collection[ir.DType] | None = None
    when: Condition | None = None
    # The operation is not elementwise, but the target broadcasts its operands all the same.
    broadcasts: bool = False


def data_type(node: ir.Node) -> ir.DType:
    """The dtype of the elements that the node works on, as opposed to its indices or its condition."""
    return (node.outputs if node.is_a("select") or not node.inputs else node.inputs)[0].dtype


class RuleTable(ir.OpTable[Rule]):
    """`@table("exp", dtypes=FLOATS, when=condition)` registers a rule. `RuleTable(a, b)` joins two tables.

    `wider` gives the dtype in which the emitter computes a node whose own dtype the rule lacks.
    """

    def __init__(self, *parts: Mapping[str, Rule], wider: Mapping[ir.DType, ir.DType] | None = None) -> None:
        super().__init__(*parts)
        self._wider = wider or {}

    def __setitem__(self, name: str, rule: Rule | Translation) -> None:
        super().__setitem__(name, rule if isinstance(rule, Rule) else Rule(rule))

    def __call__(  # type: ignore[override]
        self,
        *names: str,
        dtypes: Collection[ir.DType] | None = None,
        when: Condition | None = None,
        broadcasts: bool = False,
    ) -> Callable[[Function], Function]:
        def register(emit: Function) -> Function:
            for name in names:
                self[name] = Rule(emit, dtypes, when, broadcasts)
            return emit

        return register

    def computes_in(self, node: ir.Node) -> ir.DType | None:
        """The node's dtype or the wider one, whichever its rule has first."""
        dtypes, dtype = self[node.op.name].dtypes, data_type(node)
        if dtypes is None or dtype in dtypes:
            return dtype
        wider = self._wider.get(dtype)
        return wider if wider in dtypes else None

    def supports(self, node: ir.Node) -> bool:
        rule = self.get(node.op.name)
        if rule is None or (rule.dtypes is not None and self.computes_in(node) is None):
            return False
        return rule.when is None or rule.when(node)
