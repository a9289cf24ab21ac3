"""Writes a parsed pickle again, in the part of protocol 2 that `weights_only` reads.

An object that `weights_only` would refuse becomes an `Unread`. Safety does not rest on this module:
`weights_only` still judges all that it writes.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from exporter._support.nesting import DEEPEST, TooDeep

from .pickles import Global, Node

_TENSOR_SUBCLASS = Global("torch._tensor", "_rebuild_from_type_v2")
_LONGEST_INT_BITS = 2000  # `weights_only` reads integers of up to 255 bytes.
_FIRST_MEMO_SLOT = 8  # pickle.dumps uses the first slots for a literal.


@dataclass(eq=False, repr=False)
class Unread:
    """Stands for an object that only its own code could build. `fields` has its items and attributes."""

    type_name: str
    fields: dict[object, Any] = field(default_factory=dict)


def plain_pickle(root: object, allowed: Container[str]) -> bytes:
    """`allowed` has the full names of the classes and functions that `weights_only` accepts."""
    writer = _Writer(allowed)
    writer.write(root, 0, in_object=False)
    return pickle.PROTO + b"\x02" + writer.data + pickle.STOP


class _Writer:
    def __init__(self, allowed: Container[str]) -> None:
        self.data = bytearray()
        self._allowed = allowed
        self._slots: dict[Node, bytes] = {}

    def write(self, value: object, depth: int, in_object: bool) -> None:
        if isinstance(value, Global) and str(value) in self._allowed:
            self._global(value.module, value.name)
        elif isinstance(value, Global):
            self._unread(str(value))
        elif not isinstance(value, Node):
            self._literal(value)
        elif value in self._slots:
            self.data += pickle.LONG_BINGET + self._slots[value]
        elif depth > DEEPEST and not in_object:
            raise TooDeep
        elif depth > 2 * DEEPEST or (depth > DEEPEST and value.kind in ("call", "new")):
            # A graph of objects, such as a linked list, may go on for long, and holds no state dict so deep.
            self._unread("a deeply nested object")
        else:
            self._node(value, depth + 1, in_object)

    def _node(self, node: Node, depth: int, in_object: bool) -> None:
        def write_all(values: Iterable[object], end: bytes) -> None:
            self.data += pickle.MARK
            for value in values:
                self.write(value, depth, in_object)
            self.data += end

        pairs = node.pairs
        if node.kind == "tuple":
            write_all(node.items, pickle.TUPLE)
            self._remember(node)
        elif node.kind == "list":
            self.data += pickle.EMPTY_LIST
            self._remember(node)
            write_all(node.items, pickle.APPENDS)
        elif node.kind == "set":
            self._global("builtins", "set")
            write_all(node.items, pickle.TUPLE + pickle.TUPLE1 + pickle.REDUCE)
            self._remember(node)
        elif node.kind == "storage":
            self.write(node.arguments, depth, in_object)
            self.data += pickle.BINPERSID
            self._remember(node)
        elif node.kind == "dict":
            self.data += pickle.EMPTY_DICT
            self._remember(node)
            write_all((part for pair in pairs for part in pair), pickle.SETITEMS)
        elif refused := self._refused_name(node):
            self._unread(refused)
            self._remember(node)
            fields = Node("dict", pairs=[*_attributes(node.state), *pairs])
            self.write(Node("dict", pairs=[("fields", fields)]), depth - 1, in_object=True)
            self.data += pickle.BUILD
        else:
            self._global(node.maker.module, node.maker.name)
            self.write(node.arguments, depth, in_object)
            self.data += pickle.REDUCE if node.kind == "call" else pickle.NEWOBJ
            self._remember(node)
            if pairs:
                write_all((part for pair in pairs for part in pair), pickle.SETITEMS)
            if node.state is not None:
                self.write(node.state, depth, in_object)
                self.data += pickle.BUILD

    def _refused_name(self, node: Node) -> str | None:
        maker = node.maker
        if maker == _TENSOR_SUBCLASS:
            maker = node.arguments.items[1]
        if not isinstance(maker, Global):
            return "a class that was pickled by value"
        return None if str(maker) in self._allowed else str(maker)

    def _remember(self, node: Node) -> None:
        slot = self._slots.setdefault(node, struct.pack("<I", _FIRST_MEMO_SLOT + len(self._slots)))
        self.data += pickle.LONG_BINPUT + slot

    def _global(self, module: str, name: str) -> None:
        self.data += pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def _unread(self, type_name: str) -> None:
        self._global(Unread.__module__, Unread.__name__)
        self._literal(type_name)
        self.data += pickle.TUPLE1 + pickle.REDUCE

    def _literal(self, value: object) -> None:
        if isinstance(value, (bytes, bytearray)):
            self._global("_codecs", "encode")
            self._literal(value.decode("latin-1"))
            self._literal("latin-1")
            self.data += pickle.TUPLE2 + pickle.REDUCE
        elif isinstance(value, int) and value.bit_length() > _LONGEST_INT_BITS:
            self._unread("a very large int")
        else:
            self.data += pickle.dumps(value, 2)[2:-1]


def _attributes(state: object) -> list[tuple[Any, Any]]:
    """An object's state is its `__dict__`, or that and its slots. Any other state is dropped."""
    if not isinstance(state, Node):
        return []
    parts = state.items if state.kind == "tuple" else [state]
    return [pair for part in parts if isinstance(part, Node) for pair in part.pairs]
