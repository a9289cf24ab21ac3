"""What a traced value depends on, and what it is on the example inputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx

from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.frontend import torch_private
from exporter.frontend.tensors import SYMBOLIC
from exporter.ir import Inexpressible

from . import replay
from .captured import Slot
from .regions import Control, defines_symbols

if TYPE_CHECKING:
    from .session import Session


class Source(enum.IntEnum):
    """The most changeable thing that a value depends on."""

    NOTHING = 0
    WEIGHTS = 1
    SIZES = 2
    CALL = 3


class ExampleValues:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sources: dict[fx.Node, Source] = {}
        self._values: dict[fx.Node, Any] = {}
        self._known: dict[sympy.Symbol, Any] = {}
        self._definers: dict[sympy.Symbol, fx.Node] = {}

    def definers(self, expr: sympy.Expr) -> list[fx.Node]:
        """The nodes that give the expression's data-dependent symbols their values."""
        symbols = [symbol for symbol in expr.free_symbols if torch_private.depends_on_data(symbol)]
        if not all(symbol in self._definers for symbol in symbols):
            for node in filter(defines_symbols, self._session.recorder.open_nodes()):
                for symbol in _symbols_in(node.meta["val"]):
                    self._definers.setdefault(symbol, node)
        return [self._definers[symbol] for symbol in symbols if symbol in self._definers]

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        symbols = _symbols_in((node.args, tuple(node.kwargs.values())))
        return [*node.all_input_nodes, *(definer for symbol in symbols for definer in self.definers(symbol))]

    def _in_order(self, last: Iterable[fx.Node], is_done: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
        """Each node that is needed and not done, after its operands. The caller makes it done."""
        pending = list(last)
        while pending:
            if is_done(node := pending[-1]):
                pending.pop()
            elif missing := [operand for operand in self._operands(node) if not is_done(operand)]:
                pending += missing
            else:
                yield node

    def _slot(self, node: fx.Node) -> Slot | None:
        return next((slot for slot in self._session.inputs.values() if slot.node is node), None)

    def source(self, *nodes: fx.Node) -> Source:
        weights = None
        for node in self._in_order(nodes, self._sources.__contains__):
            if node.op == "placeholder":
                weights = weights or {
                    slot.node
                    for slot in self._session.inputs.values()
                    if slot.role not in (*CALLER_ROLES, Role.STATE)
                }
                self._sources[node] = Source.WEIGHTS if node in weights else Source.CALL
                continue
            symbols = _symbols_in((node.args, tuple(node.kwargs.values())))
            own = Source.NOTHING if all(map(self.definers, symbols)) else Source.SIZES
            inherited = (self._sources[operand] for operand in self._operands(node))
            self._sources[node] = Source.CALL if isinstance(node.target, Control) else max((own, *inherited))
        return max((self._sources[node] for node in nodes), default=Source.NOTHING)

    def weights_under(self, *nodes: fx.Node) -> list[Slot]:
        seen: set[fx.Node] = set()
        for node in self._in_order(nodes, seen.__contains__):
            seen.add(node)
        return [slot for slot in self._session.inputs.values() if slot.node in seen]

    def value(self, node: fx.Node) -> Any:
        sizes = self._session.sizes
        self._known |= {symbol: sympy.Integer(sizes.axes[name].given) for symbol, name in sizes.names.items()}
        for each in self._in_order([node], self._values.__contains__):
            with torch_private.outside_the_trace(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                if each.op != "placeholder":
                    replay.run_node(each, self._values, self._known)
                elif (
                    (slot := self._slot(each))
                    and slot.value is not None
                    and not torch_private.lacks_data(slot.value)
                ):
                    self._values[each] = replay.laid_out(slot.value.detach().cpu(), slot.fake)
                else:
                    raise Inexpressible("Python reads a tensor that has no data at export time")
        return self._values[node]

    def number(self, expr: sympy.Expr) -> sympy.Expr:
        for node in self.definers(expr):
            self.value(node)
        return expr.xreplace(self._known)


def _symbols_in(item: Any) -> list[sympy.Symbol]:
    if isinstance(item, (list, tuple)):
        return [symbol for part in item for symbol in _symbols_in(part)]
    if isinstance(item, torch.Tensor):
        return _symbols_in(item.shape)
    return sorted(item.node.expr.free_symbols, key=str) if isinstance(item, SYMBOLIC) else []
