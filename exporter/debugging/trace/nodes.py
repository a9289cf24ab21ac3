"""Where the value of an FX node comes from."""

from __future__ import annotations

import dataclasses
from operator import getitem

from torch import fx

from exporter.ir import Origin


def operator_node(node: fx.Node) -> fx.Node:
    """The operator that makes a value. An operator with several results hands them out by `getitem`."""
    return node.args[0] if node.target is getitem else node


def origin_of(node: fx.Node) -> Origin:
    maker = operator_node(node)
    return dataclasses.replace(maker.meta.get("origin", Origin()), aten=str(maker.target), fx_node=node.name)
