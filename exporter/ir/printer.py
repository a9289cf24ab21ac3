"""The IR as text, for people."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .graph import Attribute, Graph, Value


def format_graph(graph: Graph, origins: bool = False) -> str:
    return "\n".join(_lines(graph, "graph", {}, origins))


def _format_attr(attr: Attribute) -> str:
    if isinstance(attr, np.ndarray):
        return str(attr.tolist()) if attr.size <= 8 else "..."
    return repr(attr)


def _lines(graph: Graph, title: str, names: dict[Value, str], origins: bool) -> Iterator[str]:
    def define(value: Value) -> str:
        names[value] = f"%{value.name or len(names)}"
        return f"{names[value]}: {value.type}"

    yield f"{title}({', '.join(map(define, graph.inputs))}):"
    for node in graph.nodes:
        arguments = [names[value] for value in node.inputs]
        arguments += [
            f"{key}={_format_attr(attr)}" for key, attr in node.attrs.items() if not isinstance(attr, Graph)
        ]
        note = f"  # {node.origin.aten} at {node.origin}" if origins else ""
        yield f"  {', '.join(map(define, node.outputs))} = {node.op.name}({', '.join(arguments)}){note}"
        for key, attr in node.attrs.items():
            if isinstance(attr, Graph):
                yield from (f"    {line}" for line in _lines(attr, key, names, origins))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"
