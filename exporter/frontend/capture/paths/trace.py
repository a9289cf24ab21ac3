"""One traced path, as a list of forms that refer to each other by position."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch import fx

from exporter.artifact.manifest import Role as SlotRole
from exporter.artifact.seed import SEED_NAME
from exporter.artifact.trees import Tree
from exporter.frontend import torch_private
from exporter.frontend.capture.digests import bytes_of
from exporter.frontend.capture.session import STRAY_PREFIX
from exporter.frontend.capture.steps import leaves_under
from exporter.frontend.tensors import SYMBOLIC
from exporter.ir import Inexpressible, Origin

from .program import Call, Form, Key, Kind, Number, Operand, Role, Step, Type

if TYPE_CHECKING:
    from exporter.frontend.capture.session import Session

# A position in the trace, or an input.
Reference = int | Step


class Entry(NamedTuple):
    form: Form
    operands: tuple[Reference, ...]


class Decision(NamedTuple):
    position: int
    continuation: Hashable
    answer: bool | None  # None where the trace stopped.
    known: bool | None  # The answer that an equal predicate got earlier.
    is_case: bool  # The predicate asks whether an index has one value, of several that are tried in turn.
    may_repeat: bool


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    # A path ends with results, with the model's own error, or at its last decision.
    results: dict[Key, Reference] | None = None
    tree: Tree | None = None
    error: str | None = None
    is_index_error: bool = False
    # Whether the path leaves something in the model's Python objects.
    leaves_state: bool = False
    # The parameters that the first result, which is the loss in a training step, has a gradient for.
    reached: set[Step] = field(default_factory=set)
    # What the path assumes of the inputs' sizes.
    guards: list[Any] = field(default_factory=list)
    # Why the path's gradient cannot be had from its aten calls, if there is a reason.
    hides_gradient: tuple[str, Origin] | None = None

    @property
    def answers(self) -> tuple[bool, ...]:
        return tuple(each.answer for each in self.decisions if each.answer is not None)


class Inputs(dict[Hashable, Step]):
    """One step for each input, which all the traces of a model share."""

    def of(self, session: Session, name: str) -> Step:
        slot = session.inputs[name]
        is_stray = name.startswith(STRAY_PREFIX) or (
            slot.role is SlotRole.CONSTANT and slot.value is not None
        )
        key = id(slot.value) if is_stray else name
        if key not in self:
            shape = tuple(size if type(size) is int else _number(size, {}) for size in slot.fake.shape)
            detail = slot.value if is_stray else name
            self[key] = Step(Form(Kind.INPUT, str(key), Type(slot.fake.dtype, shape), detail=detail))
        return self[key]


def _number(number: Any, symbols: dict[Any, Any]) -> Number:
    return Number(torch_private.expression_as_made(number).xreplace(symbols), number.node.pytype)


def asks(flag: torch.Tensor) -> None:
    """In an explored graph, the target of a node that marks a decision."""


def placeholder(place: int) -> sympy.Symbol:
    return sympy.Symbol(f"#{place}")


class Tracker:
    """Keeps a `Trace` up with the graph that a session records."""

    def __init__(self, session: Session, inputs: Inputs) -> None:
        self.trace = Trace()
        self._session, self._inputs = session, inputs
        self._references: dict[fx.Node, Reference] = {}
        self._symbols: dict[sympy.Symbol, int] = {}
        self._computations: dict[Hashable, int] = {}
        self._numbers: list[int] = []  # Equal for entries that compute the same value.
        self._last: fx.Node | None = None

    def add(self, form: Form, *operands: Reference) -> int:
        computation = form.kind, form.text, tuple(map(self.identity, operands))
        self._numbers.append(self._computations.setdefault(computation, len(self._numbers)))
        self.trace.entries.append(Entry(form, operands))
        return len(self._numbers) - 1

    def identity(self, reference: Reference) -> Hashable:
        return reference if isinstance(reference, Step) else self._numbers[reference]

    def reference(self, node: fx.Node) -> Reference:
        if node not in self._references and node.op == "placeholder":
            names = (name for name, slot in self._session.inputs.items() if slot.node is node)
            name = next(names, None)  # What an earlier call left in Python has no name.
            self._references[node] = (
                Step(Form(Kind.INPUT)) if name is None else self._inputs.of(self._session, name)
            )
        elif node not in self._references:
            self.catch_up()
        return self._references[node]

    def catch_up(self) -> None:
        fresh = []
        for node in reversed(self._session.recorder.graph.nodes):
            if node is self._last or node.op == "placeholder":
                break
            fresh.append(node)
        with torch_private.outside_the_trace():
            for node in reversed(fresh):
                self._last = node
                if node.target is not asks:
                    self._references[node] = self._add_node(node)

    def _add_node(self, node: fx.Node) -> int:
        value, origin = node.meta.get("val"), node.meta.get("origin", Origin())
        if node.op == "get_attr":
            constant = node.meta["constant"]
            kind = Type(constant.dtype, tuple(constant.shape))
            return self.add(Form(Kind.LITERAL, bytes_of(constant), kind, origin, constant))
        operands: list[Reference] = []
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda item: self._argument(item, operands)
        )
        if "as_strided" in str(node.target):  # The call means something else in another layout.
            kwargs = {**kwargs, STRIDES: str(node.args[0].meta["val"].stride())}
        has_gradient = node.target is operator.getitem or node.meta.get("has_gradient", True)
        call = Call(node.target, args, kwargs, has_gradient)
        type, sizes = self._type(value)
        position = self.add(Form(Kind.CALL, _text(call), type, origin, call), *operands, *sizes)
        self._define_symbols(value, position)
        return position

    def _argument(self, item: Any, operands: list[Reference]) -> Any:
        if isinstance(item, fx.Node):
            operands.append(self.reference(item))
            return _Leaf(Operand(len(operands) - 1))
        if not isinstance(item, SYMBOLIC):
            return item
        if unknown := [symbol for symbol in _data_symbols(item) if symbol not in self._symbols]:
            raise Inexpressible(f"the number {unknown[0]} is not known on every path")
        symbols = _data_symbols(item)
        renamed = {symbol: placeholder(len(operands) + place) for place, symbol in enumerate(symbols)}
        operands += [self._symbols[symbol] for symbol in symbols]
        return _Leaf(_number(item, renamed))

    def _type(self, value: Any) -> tuple[Type | None, list[int]]:
        if not isinstance(value, torch.Tensor):
            return None, []
        symbols = list(dict.fromkeys(symbol for size in value.shape for symbol in _data_symbols(size)))
        if not all(symbol in self._symbols for symbol in symbols):
            return None, []
        renamed = {symbol: placeholder(place) for place, symbol in enumerate(symbols)}
        shape = tuple(size if type(size) is int else _number(size, renamed) for size in value.shape)
        return Type(value.dtype, shape, len(symbols)), [self._symbols[symbol] for symbol in symbols]

    def _define_symbols(self, value: Any, position: int) -> None:
        numbers = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, number in numbers:
            symbols = _data_symbols(number)
            is_bare = axis is None or (symbols and torch_private.expression_as_made(number).is_Symbol)
            if is_bare and len(symbols) == 1 and symbols[0] not in self._symbols:
                kind = Type(float if number.node.pytype is float else int)
                self._symbols[symbols[0]] = self.add(Form.of(Kind.SYMBOL, axis, kind), position)

    def note_reached(self, result: object) -> None:
        session, first = self._session, next(iter(torch_private.pytree.tree_leaves(result)), None)
        leaves = set(map(id, leaves_under([first]))) if isinstance(first, torch.Tensor) else ()
        names = (name for name, traced in session.traced.items() if id(traced) in leaves)
        parameters = (name for name in names if session.inputs[name].role is SlotRole.PARAMETER)
        self.trace.reached = {self._inputs.of(session, name) for name in parameters}

    def finish(self, tree: Tree) -> None:
        """Takes the session's outputs and updates as the path's results."""
        session, results = self._session, dict[Hashable, Reference]()
        self.catch_up()
        self.trace.tree = self._with_numbers(tree, "", results)
        for name, slot in session.inputs.items():
            if slot.role is not SlotRole.PARAMETER and name != SEED_NAME:
                results[Role.UPDATE, self._inputs.of(session, name)] = self._inputs.of(session, name)
        for slot in session.outputs.values():
            if slot.rebinds:
                raise Inexpressible(f"the model replaces {slot.of} in its container, and branches on data")
            if slot.of not in (None, SEED_NAME):
                results[Role.UPDATE, self._inputs.of(session, str(slot.of))] = self.reference(slot.node)
        self.trace.results = results

    def _with_numbers(self, tree: Tree, path: str, results: dict[Hashable, Reference]) -> Tree:
        """Python's numbers become results too, since the paths may differ in them."""
        if "items" in tree:
            items = [
                (key, self._with_numbers(item, f"{path}.{key!r}", results)) for key, item in tree["items"]
            ]
            return {**tree, "items": items}
        if "tensor" in tree:
            node = self._session.outputs[tree["tensor"]].node
            found = self.reference(node)
            if tree.get("number"):
                kind = Type({torch.bool: bool, torch.int64: int}.get(node.meta["val"].dtype, float))
                call = Call(torch.Tensor.item, (_Leaf(Operand(0)),), {}, False)
                found = self.add(Form(Kind.CALL, _text(call), kind, detail=call), found)
        elif type(number := tree["value"]) in (bool, int, float):
            found = self.add(Form.of(Kind.LITERAL, number, Type(type(number))))
        else:
            return tree
        results[Role.OUTPUT, path] = found
        return {"tensor": path}


STRIDES = "traced strides"


@dataclass(frozen=True)
class _Leaf:
    """Keeps FX from taking a named tuple apart."""

    item: Operand | Number


def leaf_of(item: Any) -> Operand | Number | None:
    return item.item if isinstance(item, _Leaf) else None


def _text(call: Call) -> str:
    def plain(item: Any) -> Any:
        return getattr(item, "__code__", item)  # Each trace makes its closures anew.

    return repr((call.target, fx.node.map_aggregate((call.args, call.kwargs), plain), call.has_gradient))


def _data_symbols(number: Any) -> list[sympy.Symbol]:
    if not isinstance(number, SYMBOLIC):
        return []
    symbols = torch_private.expression_as_made(number).free_symbols
    return sorted(
        filter(torch_private.depends_on_data, symbols), key=lambda symbol: (len(symbol.name), symbol.name)
    )
