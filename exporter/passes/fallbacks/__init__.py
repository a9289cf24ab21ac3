"""Stand-ins for the primitives that a target lacks, each with the meaning that the IR states.

They may be written in terms of each other: `legalize` takes the first that ends in supported nodes.
"""

from __future__ import annotations

import functools

from exporter import ir

from ..rewrite import Rewritten, Rule
from . import arithmetic, ordering, writes
from .division import sharpen
from .loops import unroll_short_loops
from .widening import in_wider_dtype
from .writes import write

__all__ = ["LAST_RESORTS", "in_wider_dtype", "sharpen", "unroll_short_loops", "write"]

_STAND_INS = ir.OpTable(arithmetic.STAND_INS, ordering.STAND_INS, writes.STAND_INS)


def _stand_in(choice: int, node: ir.Node) -> Rewritten:
    ways = _STAND_INS.get(node.op.name, ())
    return ways[choice](*node.inputs, **node.attrs) if choice < len(ways) else None


# Widening comes first, so that a half type is rounded once and a small integer wraps once.
LAST_RESORTS: tuple[Rule, ...] = (
    in_wider_dtype,
    *(functools.partial(_stand_in, choice) for choice in range(max(map(len, _STAND_INS.values())))),
)
