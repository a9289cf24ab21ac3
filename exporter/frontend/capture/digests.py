"""Names each node of a trace by what it computes, so that the values of two traces can be compared."""

from __future__ import annotations

import enum
import hashlib
import re
from typing import NamedTuple

import torch
from torch import fx

from exporter.artifact.manifest import Role
from exporter.frontend import torch_private
from exporter.ir import Inexpressible, Origin

from .regions import defines_symbols
from .session import STRAY_PREFIX, Session

_DATA_SYMBOL = re.compile(r"\bz?uf?\d+\b")
_SIZE_SYMBOL = re.compile(r"\bs\d+\b")


class Varies(enum.IntEnum):
    """What a value depends on, of the things that differ from call to call."""

    NEVER = 0
    WITH_SIZES = 1
    WITH_DATA = 2


class Digest(NamedTuple):
    text: str
    varies: Varies


UNKNOWN = Digest("left by an earlier call", Varies.WITH_DATA)


class Digests:
    """`given` has the digests of the nodes that stand for what an earlier call left."""

    def __init__(self, session: Session, given: dict[fx.Node, Digest]) -> None:
        self._session = session
        self._symbols: dict[str, str] = {}
        self.of = dict(given)
        updated = {slot.of for slot in session.outputs.values() if slot.role is Role.UPDATE}
        for name, slot in session.inputs.items():
            is_fixed = slot.role not in (Role.INPUT, Role.COTANGENT, Role.STATE) and name not in updated
            label = f"{self._label(name)} {slot.fake.dtype}"
            if slot.role is Role.STATE and slot.value is not None and not slot.fake.dim():
                label += bytes_of(slot.value)
            self.of.setdefault(slot.node, Digest(label, Varies.NEVER if is_fixed else Varies.WITH_DATA))
        self._given = given
        self._catch_up()

    def _catch_up(self) -> None:
        for node in self._session.recorder.graph.nodes:
            if node not in self.of:
                self.of[node] = self._digest(node)

    def of_tensor(self, tensor: torch.Tensor) -> Digest:
        if not torch_private.is_functional(tensor):  # It was made inside a function transform.
            return UNKNOWN
        try:
            node = self._session.recorder.node_of(torch_private.from_functional(tensor))
        except (Inexpressible, RuntimeError):  # The tensor was made inside a branch, or in another trace.
            return UNKNOWN
        if node not in self.of:  # Applying the updates made through a view adds nodes.
            self._catch_up()
        return self.of.get(node, UNKNOWN)

    def _label(self, name: str) -> str:
        """The number in the name of a stray tensor depends on the order of use."""
        return str(id(self._session.inputs[name].value)) if name.startswith(STRAY_PREFIX) else name

    def _digest(self, node: fx.Node) -> Digest:
        varies = max(
            (self.of.get(used, UNKNOWN).varies for used in node.all_input_nodes), default=Varies.NEVER
        )
        if node.op == "get_attr":
            return Digest(bytes_of(node.meta["constant"]), varies)
        with torch_private.outside_the_trace():
            text = repr(fx.map_arg((node.args, node.kwargs), lambda used: self.of.get(used, UNKNOWN).text))
        if _DATA_SYMBOL.search(text):
            varies = Varies.WITH_DATA
        elif _SIZE_SYMBOL.search(text):
            varies = max(varies, Varies.WITH_SIZES)
        # The numbers of data-dependent symbols depend on how many came before.
        text = _DATA_SYMBOL.sub(lambda symbol: self._symbols.get(symbol[0], UNKNOWN.text), text)
        text = hashlib.sha256(f"{node.target}{text}".encode()).hexdigest()
        if defines_symbols(node):
            made = node.meta["val"] if isinstance(node.meta["val"], (list, tuple)) else [node.meta["val"]]
            shapes = repr([getattr(value, "shape", value) for value in made])
            for index, symbol in enumerate(_DATA_SYMBOL.findall(shapes)):
                self._symbols.setdefault(symbol, f"{text}.{index}")
        return Digest(text, varies)

    def effects(self) -> dict[str, str]:
        """What the call returns, updates and asserts."""
        session, effects = self._session, {}
        for name, slot in session.outputs.items():
            label = f"update of {self._label(slot.of)}" if slot.role is Role.UPDATE and slot.of else name
            effects[label] = self.of[slot.node].text
        for node in session.recorder.graph.nodes:
            # A call that fills a cache checks constants that later calls do not compute.
            if (
                node.op == "call_function"
                and node.meta.get("val") is None
                and "always_holds" not in node.meta
            ):
                effects[self.of[node].text] = ""
        return effects

    def origins(self) -> dict[str, Origin]:
        """The place of each operator that an output needs, in the order of the trace."""
        live = {slot.node for slot in self._session.outputs.values()}
        nodes = list(self._session.recorder.graph.nodes)
        for node in reversed(nodes):
            if node in live and node not in self._given:
                live.update(node.all_input_nodes)
        made = (node for node in nodes if node in live and node not in self._given and "origin" in node.meta)
        return {self.of[node].text: node.meta["origin"] for node in made}


def bytes_of(tensor: torch.Tensor) -> str:
    with torch_private.outside_the_trace():
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes()
        return hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode() + data).hexdigest()
