"""What becomes a `linalg.generic`: elementwise groups, and reading or collecting at computed positions."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir as mlir

from exporter import ir, passes
from exporter.ir import DType, Node
from exporter.ir.ops.windows import Steps
from exporter.passes.elementwise_groups import Group, Read, elementwise_groups
from exporter.targets.mlir import NativeOp, RuleTable, identity

from .crossings import separate_crossings
from .emitter import Access, Emitter
from .forms import WINDOW_WINNER
from .scalars import SCALARS, combine, convert
from .writes import COLLECT

RULES = RuleTable()
GROUP = NativeOp("group")


def _is_computed(source: ir.Value) -> bool:
    """Whether a loop works this value out for itself, and so does not read it."""
    if node := source.made_by("convert"):
        return node.inputs[0].made_by("size") is not None
    return bool(
        source.made_by("iota") or source.made_by("size") or (source.made_by("constant") and source.numel == 1)
    )


def _tensor_reads(group: Group) -> list[Read]:
    return list(dict.fromkeys(read for read in group.reads.values() if not _is_computed(read.source)))


def _before_transposes(graph: ir.Graph) -> set[ir.Value]:
    """The values that IREE hoists a transpose to."""
    found: set[ir.Value] = set()
    for node in reversed(graph.nodes):
        passes_up = node.op.elementwise or node.is_a("reshape", "slice", "broadcast")
        if node.is_a("transpose") or (passes_up and node.output in found):
            found.update(node.inputs)
    return found


def fuse_groups(graph: ir.Graph) -> ir.Graph:
    """The graph with one node for each elementwise group."""
    graph = separate_crossings(graph)
    # Any grouping is as plain as another, and IREE fails on several results of which one is transposed.
    groups = elementwise_groups(graph, _before_transposes(graph))
    last = {group.nodes[-1]: group for group in groups}
    nodes = []
    for node in graph.nodes:
        if group := last.get(node):
            sources = tuple(read.source for read in _tensor_reads(group))
            attrs = {"group": group, "result": tuple(value.type for value in group.outputs)}
            nodes.append(Node(GROUP, sources, attrs, node.origin, tuple(group.outputs)))
        elif node.regions:
            regions = {name: fuse_groups(region) for name, region in node.attrs.items()}
            nodes.append(Node(node.op, node.inputs, regions, node.origin, node.outputs))
        elif not node.op.elementwise and not node.is_a("broadcast"):
            nodes.append(node)
    return passes.remove_dead_code(ir.Graph(graph.scope, graph.inputs, nodes, graph.outputs))


def _number(e: Emitter, index: mlir.Value, dtype: DType) -> mlir.Value:
    return convert(
        e, DType.I64, e.builder.value("arith.index_cast", e.builder.element(DType.I64), index), dtype
    )


def _computed(e: Emitter, read: Read) -> mlir.Value:
    source = read.source
    converted = source.made_by("convert")
    if size := (converted.inputs[0] if converted else source).made_by("size"):
        return _number(e, e.size(size.attrs["size"]), source.dtype)
    if source.made_by("iota"):
        (axis,) = read.axes
        return e.scalar(0, source.dtype) if axis is None else _number(e, e.position(axis), source.dtype)
    return e.element(source, None)


@RULES(GROUP.name)
def _group(e: Emitter, node: Node, *tensors: mlir.Value, group: Group, **_: ir.Attribute) -> list[mlir.Value]:
    reads, builder = _tensor_reads(group), e.builder
    # These come before the loop, where later loops can share them.
    scalars = {
        read: _computed(e, read)
        for read in group.reads.values()
        if _is_computed(read.source) and not read.source.made_by("iota")
    }

    def body(*elements: mlir.Value) -> list[mlir.Value]:
        known = scalars | dict(zip(reads, elements, strict=False))
        values = {
            value: known[read] if read in known else _computed(e, read) for value, read in group.reads.items()
        }
        for member in group.nodes:
            if member.op.elementwise:
                builder.location = builder.locate(member.origin)
                operands = [values[value] for value in member.inputs]
                rule = SCALARS[member.op.name].emit
                values[member.output] = rule(e, member.inputs[0].dtype, *operands, **member.attrs)
        return [values[value] for value in group.outputs]

    starts = [e.empty(value.shape, value.dtype) for value in group.outputs]
    return e.generic([(tensor, read.axes) for tensor, read in zip(tensors, reads, strict=True)], starts, body)


def _tabulate(
    e: Emitter, node: Node, element: Callable[..., mlir.Value], *inputs: tuple[mlir.Value, Access]
) -> list[mlir.Value]:
    """`element` takes the position in the result, and an element of each input."""
    output = node.output

    def body(*elements: mlir.Value) -> list[mlir.Value]:
        return [element([e.position(axis) for axis in range(output.rank)], *elements[:-1])]

    return e.generic(inputs, [e.empty(output.shape, output.dtype)], body)


@RULES("iota")
def _iota(e: Emitter, node: Node, length: ir.Size, dtype: DType) -> list[mlir.Value]:
    return _tabulate(e, node, lambda place: _number(e, place[0], dtype))


@RULES("size")
def _size(e: Emitter, node: Node, size: ir.Size) -> mlir.Value:
    type = e.builder.type_of(node.output)
    return e.builder.value("tensor.from_elements", type, _number(e, e.size(size), DType.I64))


@RULES("reverse")
def _reverse(e: Emitter, node: Node, x: mlir.Value, axes: tuple[int, ...]) -> list[mlir.Value]:
    lasts = {axis: e.size(node.output.shape[axis] - 1) for axis in axes}

    def element(place: list[mlir.Value]) -> mlir.Value:
        mirrored = [e.arith("subi", lasts[n], index) if n in axes else index for n, index in enumerate(place)]
        return e.read(node.inputs[0], mirrored)

    return _tabulate(e, node, element)


@RULES("take", "gather")
def _gather(e: Emitter, node: Node, x: mlir.Value, indices: mlir.Value, axis: int) -> list[mlir.Value]:
    source, index = node.inputs
    end = axis + index.rank if node.is_a("take") else axis + 1
    access = range(axis, end) if node.is_a("take") else range(index.rank)

    def element(place: list[mlir.Value], number: mlir.Value) -> mlir.Value:
        return e.read(source, [*place[:axis], e.clamped(number, source.shape[axis]), *place[end:]])

    return _tabulate(e, node, element, (indices, access))


@RULES(COLLECT.name)
def _collect(
    e: Emitter, node: Node, indices: mlir.Value, updates: mlir.Value, axis: int, how: str, **_: ir.Attribute
) -> list[mlir.Value]:
    """A scatter as a reduction: each element looks through all the updates of its row for its own."""
    rank, dtype, index_type = node.output.rank, node.output.dtype, node.inputs[0].dtype
    access = [rank if loop == axis else loop for loop in range(rank)]
    nothing = e.scalar(identity(how, dtype), dtype)

    def body(number: mlir.Value, update: mlir.Value, old: mlir.Value) -> list[mlir.Value]:
        mine = SCALARS["eq"].emit(e, index_type, number, _number(e, e.position(axis), index_type))
        return [combine(e, how, dtype, old, e.arith("select", mine, update, nothing))]

    start = e.filled(node.output.shape, dtype, identity(how, dtype))
    return e.generic([(indices, access), (updates, access)], [start], body, reductions=1)


@RULES(WINDOW_WINNER.name)
def _window_winner(
    e: Emitter,
    node: Node,
    x: mlir.Value,
    places: mlir.Value,
    best: mlir.Value,
    window: Steps,
    strides: Steps,
    dilations: Steps,
    **_: ir.Attribute,
) -> list[mlir.Value]:
    """The greatest of: a NaN's place, and the complement of a maximum's place. Padding has the place -1."""
    shape, dtype = node.output.shape, node.inputs[0].dtype
    rank, kind = len(shape), DType.I32
    taps = [
        f"d{2 + n} * {s} + d{rank + n} * {d}" for n, (s, d) in enumerate(zip(strides, dilations, strict=True))
    ]
    nothing, zero = e.scalar(kind.lowest, kind), e.scalar(0, kind)

    def body(
        value: mlir.Value, place: mlir.Value, maximum: mlir.Value, _: mlir.Value, old: mlir.Value
    ) -> list[mlir.Value]:
        wins = e.arith(
            "andi", SCALARS["eq"].emit(e, dtype, value, maximum), SCALARS["ge"].emit(e, kind, place, zero)
        )
        key = e.arith("select", wins, SCALARS["not"].emit(e, kind, place), nothing)
        if dtype.is_float:
            key = e.arith("select", SCALARS["ne"].emit(e, dtype, value, value), place, key)
        return [combine(e, "max", kind, old, key)]

    extent = (e.empty(window, dtype), range(rank, rank + len(window)))
    inputs: list[tuple[mlir.Value, Access]] = [
        (x, (0, 1, *taps)),
        (places, taps),
        (best, range(rank)),
        extent,
    ]
    return e.generic(inputs, [e.filled(shape, kind, kind.lowest)], body, reductions=len(window))
