"""Finds the inputs whose memory layout decides a result, because the model calls `as_strided`.

A program gets an input's elements and not its storage, so it holds only for the example's layout.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx

from exporter.artifact.manifest import Role
from exporter.frontend.capture import Captured
from exporter.ir import Size

from .symbols import Symbols

aten = torch.ops.aten
# The position of each operator's storage offset among its arguments.
_OFFSET_AT = {aten.as_strided: 3, aten.as_strided_copy: 3, aten.as_strided_scatter: 4}
# These lay their result out in one way, whatever the strides of their operands.
_OWN_LAYOUT = frozenset({aten.mm, aten.bmm, aten.addmm, aten.embedding, aten.gather, aten.index_select})


class Layout(NamedTuple):
    strides: tuple[Size, ...]
    # None if the model addresses storage only from the input's own start.
    offset: Size | None


def _operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _layout_sources(nodes: list[fx.Node]) -> set[fx.Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        if _operator(node := waiting.pop()) not in _OWN_LAYOUT:
            new = set(node.all_input_nodes) - found
            found |= new
            waiting += new
    return found


def addressed_layouts(captured: Captured, symbols: Symbols) -> dict[str, Layout]:
    if not captured.storage_lines:
        return {}
    calls = [
        node
        for node in captured.graph.nodes
        if _operator(node) in _OFFSET_AT
        and (node.meta["origin"].file, node.meta["origin"].line) in captured.storage_lines
    ]
    sources = _layout_sources([node.args[0] for node in calls])
    absolute = [
        node.args[0].meta["val"].untyped_storage()
        for node in calls
        if any(offset is not None for offset in node.args[_OFFSET_AT[_operator(node)] :])
    ]
    return {
        slot.name: Layout(
            tuple(map(symbols.size, slot.fake.stride())),
            symbols.size(slot.fake.storage_offset())
            if any(storage is slot.fake.untyped_storage() for storage in absolute)
            else None,
        )
        for slot in captured.inputs
        if slot.role is Role.INPUT and slot.node in sources
    }
