"""The arithmetic and the memory of an IR graph, counted at given sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from exporter import ir
from exporter.ir import Trait
from exporter.ir import sizes as ir_sizes
from exporter.passes.folding import splat_of

from .views import storage_of


@dataclass(frozen=True)
class Work:
    """A multiply-add is two operations, and any other arithmetic is one for each element."""

    matrix: int = 0  # In matrix products and convolutions.
    other: int = 0

    @property
    def total(self) -> int:
        return self.matrix + self.other

    def __add__(self, more: Work) -> Work:
        return Work(self.matrix + more.matrix, self.other + more.other)


class Meter:
    """Counts at the given sizes of the symbols. `caveats` collects where a count is not exact."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self.caveats: dict[str, None] = {}
        self._counts: dict[ir.SymSize, int] = {}
        self._expansions: dict[str, Work] = {}

    def count(self, size: ir.Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._counts:
            for name in sorted(ir_sizes.symbols_of(size) - self.sizes.keys()):
                high = size.scope.symbols[name].high
                self.sizes[name] = 1 if high is None else self.count(high)
                self.caveats[f"{name} depends on data, and is counted as {self.sizes[name]}"] = None
            self._counts[size] = int(ir_sizes.substitute(size, self.sizes))
        return self._counts[size]

    def elements(self, shape: ir.Shape) -> int:
        return math.prod(map(self.count, shape))

    def bytes(self, value: ir.Value) -> int:
        return self.elements(value.shape) * value.dtype.bits // 8

    def bytes_read(self, value: ir.Value) -> int:
        """A slice reads less than its storage, and a broadcast no more."""
        least = self.bytes(value)
        while value.node is not None and value.node.has(Trait.VIEW):
            value = value.node.inputs[0]
            least = min(least, self.bytes(value))
        return least

    def bytes_made(self, node: ir.Node) -> int:
        return 0 if node.has(Trait.VIEW) or node.is_a("constant") else sum(map(self.bytes, node.outputs))

    def work(self, node: ir.Node) -> Work:
        inputs = node.inputs
        if node.has(Trait.MOVES_DATA) or node.has(Trait.SOURCE) or node.is_a("convert", "bitcast"):
            return Work()
        made = self.elements(node.outputs[0].shape) if node.outputs else 0
        bias = made * (len(inputs) == 3)
        if node.is_a("matmul", "linear"):
            return Work(2 * made * self.count(inputs[0].shape[-1]), bias)
        if node.is_a("conv"):
            return Work(2 * made * self.elements(inputs[1].shape[1:]), bias)
        if node.is_a("conv_transpose"):
            return Work(2 * self.elements(inputs[0].shape + inputs[1].shape[1:]), bias)
        if node.is_a("conv_weight_grad"):
            return Work(2 * self.elements(inputs[1].shape + node.output.shape[1:]))
        if node.is_a("max_pool", "max_pool_indices", "avg_pool"):
            return Work(0, made * self.elements(node.attrs["window"]))
        if node.is_a("put", "scatter"):
            return Work(0, self.elements(inputs[2].shape) * (node.attrs["combine"] != "set"))
        if node.is_a("sort", "top_k"):
            length = self.count(inputs[0].shape[node.attrs["axis"]])
            return Work(0, self.elements(inputs[0].shape) * max(length - 1, 0).bit_length())
        if node.is_a("cond"):
            return max(map(self._graph_work, node.regions), key=lambda work: work.total)
        if node.is_a("while"):
            body, rounds = self._graph_work(node.attrs["body"]), self._rounds(node)
            return Work(body.matrix * rounds, body.other * rounds)
        if node.is_a("custom_call"):
            self.caveats[f"the work of the custom call {node.attrs['name']} is not counted"] = None
            return Work()
        if node.op.composite:
            return self._expansion_work(node)
        return Work(0, max([made, *(self.elements(value.shape) for value in inputs)]))

    def _graph_work(self, graph: ir.Graph) -> Work:
        return sum(map(self.work, graph.nodes), Work())

    def _expansion_work(self, node: ir.Node) -> Work:
        """Expanded at fixed sizes, so that no guard is added to the program."""
        types = [ir.TensorType(tuple(map(self.count, value.shape)), value.dtype) for value in node.inputs]
        attrs = {key: ir_sizes.map_sizes(attr, self.count) for key, attr in node.attrs.items()}
        key, expand = repr((node.op, types, attrs)), node.op.expand
        if key not in self._expansions and expand is not None:
            self._expansions[key] = self._graph_work(
                ir.build(lambda *values: expand(*values, **attrs), types)
            )
        return self._expansions.get(key, Work())

    def _rounds(self, loop: ir.Node) -> int:
        """The length of a loop in the form that `ir.for_loop` gives it."""
        test, body = loop.attrs["test"], loop.attrs["body"]
        below, step = test.outputs[0].made_by("lt"), body.outputs[0].made_by("add")
        if below and step and (below.inputs[0], step.inputs[0]) == (test.inputs[0], body.inputs[0]):
            size = below.inputs[1].made_by("size")
            limit = self.count(size.attrs["size"]) if size else splat_of(below.inputs[1])
            if isinstance(limit, int) and (splat_of(loop.inputs[0]), splat_of(step.inputs[1])) == (0, 1):
                return max(limit, 0)
        self.caveats[f"the loop at {loop.origin} depends on data, and is counted once"] = None
        return 1

    def live_bytes(self, graph: ir.Graph) -> list[int]:
        """While each node runs: the bytes of the results that are still needed, its own included."""
        last_use = {value: at for at, node in enumerate(graph.nodes) for value in node.outputs}
        last_use |= {storage_of(value): at for at, node in enumerate(graph.nodes) for value in node.inputs}
        last_use |= {storage_of(value): len(graph.nodes) for value in graph.outputs}
        freed, live, profile = [0] * (len(graph.nodes) + 1), 0, []
        for at, node in enumerate(graph.nodes):
            for value in node.outputs if self.bytes_made(node) else ():
                live += self.bytes(value)
                freed[last_use[value]] += self.bytes(value)
            profile.append(
                live + max((max(self.live_bytes(region), default=0) for region in node.regions), default=0)
            )
            live -= freed[at]
        return profile
