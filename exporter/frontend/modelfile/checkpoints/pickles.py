"""Parses a pickle of any protocol into plain nodes. Nothing that the pickle names is imported or called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from exporter._support.nesting import DEEPEST, TooDeep


@dataclass(frozen=True)
class Global:
    """A class or a function, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Node:
    """A container or an object. Numbers, strings and bytes stand for themselves."""

    kind: str  # "tuple", "list", "set", "dict", "storage", "call" or "new".
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    maker: Any = None  # What a "call" calls, or the class of a "new".
    arguments: Any = None  # Also the persistent id of a "storage".
    state: Any = None
    tuple_depth: int = 0


@dataclass(frozen=True)
class Pickle:
    root: object
    storages: list[Node]
    called: set[Global]


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE")
_CONTAINERS = {
    "EMPTY_LIST": "list", "LIST": "list", "EMPTY_SET": "set", "FROZENSET": "set",
    "EMPTY_DICT": "dict", "DICT": "dict",
}  # fmt: skip


def parse(stream: IO[bytes]) -> Pickle:
    """Reads one pickle. Raises ValueError if it is malformed."""
    parser = _Parser()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            parser.step(opcode, argument)
    except (LookupError, AttributeError, TypeError, MemoryError, OverflowError) as error:
        raise ValueError(f"its pickle is malformed: {type(error).__name__}") from None
    return Pickle(parser.root, parser.storages, parser.called)


class _Parser:
    def __init__(self) -> None:
        self.root: object = None
        self.storages: list[Node] = []
        self.called: set[Global] = set()
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, object] = {}

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        if name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if name == "MEMOIZE" else argument] = self._stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            self._stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(self._stack))
        elif name == "DUP":
            self._stack.append(self._stack[-1])
        elif name == "STOP":
            self.root = self._stack.pop()
        else:
            operands = self._pop(opcode.stack_before)
            if opcode.stack_after:
                self._stack.append(self._result(name, argument, operands))

    def _pop(self, wanted: list[pickletools.StackObject]) -> list[Any]:
        if pickletools.markobject in wanted:
            start = self._marks.pop() - wanted.index(pickletools.markobject)
        else:
            start = len(self._stack) - len(wanted)
        if start < 0:
            raise IndexError
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def _result(self, name: str, argument: Any, operands: list[Any]) -> object:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if "TUPLE" in name:
            return _tuple(operands)
        if name in _CONTAINERS:
            kind = _CONTAINERS[name]
            return Node(kind, pairs=_pairs(operands)) if kind == "dict" else Node(kind, operands)
        if name in ("GLOBAL", "STACK_GLOBAL"):
            module, attribute = operands or argument.split(" ", 1)
            return Global(module.replace("__builtin__", "builtins"), attribute.strip())
        if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            if isinstance(operands[0], Global):
                self.called.add(operands[0])
            return Node("call" if name == "REDUCE" else "new", maker=operands[0], arguments=operands[1])
        if name == "BINPERSID":
            # The format without a zip archive stores a module's class with its source, as a persistent id.
            if operands[0].items[0] == "module":
                return operands[0].items[1]
            self.storages.append(Node("storage", arguments=operands[0]))
            return self.storages[-1]
        if name in ("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS", "BUILD"):
            return _filled(name, *operands)
        if any(literal in name for literal in _LITERALS):
            return argument
        raise ValueError(f"its pickle uses the instruction {name}, which torch.save does not write")


def _tuple(items: list[Any]) -> Node:
    # CPython hashes nested tuples by unguarded recursion, so a deep one as a key kills the process.
    depth = 1 + max((item.tuple_depth for item in items if isinstance(item, Node)), default=0)
    if depth > DEEPEST:
        raise TooDeep
    return Node("tuple", items, tuple_depth=depth)


def _pairs(values: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _filled(name: str, target: object, *values: object) -> object:
    if not isinstance(target, Node) or target.kind == "tuple":
        raise TypeError
    if name == "BUILD":
        (target.state,) = values
    elif name.startswith("SETITEM"):
        target.pairs += _pairs(list(values))
    else:
        target.items += values
    return target
