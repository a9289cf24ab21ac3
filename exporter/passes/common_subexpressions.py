"""Merges nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from exporter import ir
from exporter.ir import Trait

from .rewrite import Rewritten, rewrite

_LARGEST_COMPARED_BYTES = 1 << 16


def _attr_key(attr: ir.Attribute) -> Hashable:
    if isinstance(attr, np.ndarray):
        return (
            (attr.dtype, attr.shape, attr.tobytes()) if attr.nbytes <= _LARGEST_COMPARED_BYTES else id(attr)
        )
    return attr.hex() if isinstance(attr, float) else attr  # 0.0 and -0.0 are equal, but not the same.


def merge_common_subexpressions(graph: ir.Graph) -> ir.Graph:
    seen: dict[Hashable, ir.Node] = {}

    def merge(node: ir.Node) -> Rewritten:
        if node.has(Trait.HAS_EFFECTS):
            return None
        attrs = tuple([(name, _attr_key(attr)) for name, attr in node.attrs.items()])
        first = seen.setdefault((ir.cursor().graph, node.op, node.inputs, attrs), node)
        return None if first is node else first.outputs

    return rewrite(graph, merge)
