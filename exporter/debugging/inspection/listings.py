"""The graph at each stage as text, with symbolic sizes under the user's names."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from exporter import ir
from exporter.compiler.stages import Stages
from exporter.execution.program import Program
from exporter.frontend.capture import Captured
from exporter.frontend.lowering import decompose
from exporter.frontend.lowering.registry import RULES
from exporter.frontend.tensors import SYMBOLIC, dtype_name

_SHORT_DTYPES = {dtype.value: str(dtype) for dtype in ir.DType}


def listing(stages: Stages, stage: str) -> str:
    if stage in ("aten", "decomposed"):
        return AtenListing(stages.captured, decomposed=stage == "decomposed").text
    if stage == "text":
        return Program.of(stages).text
    return ir.format_graph(getattr(stages, "lowered" if stage == "ir" else stage), origins=True)


def listing_after(stages: Stages, pass_name: str) -> str:
    return ir.format_graph(stages.after(pass_name), origins=True)


def value_names(graph: ir.Graph) -> dict[ir.Value, str]:
    """Each value's name in the listing of the graph."""

    def defined(graph: ir.Graph) -> Iterator[ir.Value]:
        yield from graph.inputs
        for node in graph.nodes:
            yield from node.outputs
            for region in node.regions:
                yield from defined(region)

    return {value: f"%{value.name or number}" for number, value in enumerate(defined(graph))}


class AtenListing:
    """With `decomposed`, each operator that has no lowering rule is replaced by its decomposition."""

    def __init__(self, captured: Captured, *, decomposed: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._captured, self._decomposed = captured, decomposed
        self._symbols = {str(symbol): name for symbol, name in captured.sizes.names.items()}
        self._numbers = itertools.count()
        names: dict[fx.Node, Any] = {slot.node: f"%{slot.name}" for slot in captured.inputs}
        inputs = ", ".join(f"%{slot.name}: {self._type(slot.fake)}" for slot in captured.inputs)
        self._lines = [f"graph({inputs}):"]
        results = self._walk(captured.graph, names, None, ())
        self.text = "\n".join([*self._lines, f"  return {', '.join(results)}"])

    def _walk(
        self, graph: fx.Graph, names: dict[fx.Node, Any], note: str | None, within: tuple[Any, ...]
    ) -> Any:
        for node in graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], names.__getitem__)
            if node.target is operator.getitem:
                source, at = names[node.args[0]], node.args[1]
                names[node] = f"{source}[{at}]" if isinstance(source, str) else source[at]
            elif node.op != "placeholder":
                names[node] = self._operator(node, names, note, within)

    def _operator(
        self, node: fx.Node, names: dict[fx.Node, Any], note: str | None, within: tuple[Any, ...]
    ) -> Any:
        if expansion := self._expansion(node, within):
            operands = [names[argument] for argument in decompose.tensor_arguments(node)]
            inner = dict(zip(expansion[1], operands, strict=True))
            note = note or f"{node.target} at {node.meta['origin']}"
            return self._walk(expansion[0], inner, note, (*within, node.target))
        label = "constant" if node.op == "get_attr" else str(node.target)
        name = f"%{node.name}.{next(self._numbers)}" if within else f"%{node.name}"
        arguments = [self._argument(argument, names) for argument in node.args]
        arguments += [f"{key}={self._argument(argument, names)}" for key, argument in node.kwargs.items()]
        call = f"{label}({', '.join(arguments)})  # {note or node.meta['origin']}"
        self._lines.append(f"  {name}: {self._type(node.meta.get('val'))} = {call}")
        self.counts[label] += 1
        return name

    def _expansion(self, node: fx.Node, within: tuple[Any, ...]) -> decompose.Expansion | None:
        if (
            not self._decomposed
            or node.op != "call_function"
            or node.target in RULES
            or node.target in within
        ):
            return None
        try:
            return decompose.expand(node, self._captured.fake_mode)
        except ir.Inexpressible:
            return None  # The operator is listed undecomposed; lowering reports the reason.

    def _argument(self, item: Any, names: dict[fx.Node, Any]) -> str:
        if isinstance(item, fx.Node):
            return str(names.get(item, f"%{item.name}"))
        if isinstance(item, (list, tuple)):
            return f"[{', '.join(self._argument(part, names) for part in item)}]"
        if isinstance(item, SYMBOLIC):
            return re.sub(r"\w+", lambda word: self._symbols.get(word[0], word[0]), str(item))
        return repr(item)

    def _type(self, fake: Any) -> str:
        if isinstance(fake, (list, tuple)):
            return f"({', '.join(map(self._type, fake))})"
        if not isinstance(fake, torch.Tensor):
            return type(fake).__name__.removesuffix("Type")
        dtype = dtype_name(fake.dtype)
        return (
            f"{_SHORT_DTYPES.get(dtype, dtype)}[{','.join(self._argument(size, {}) for size in fake.shape)}]"
        )
