"""Each operation on padded tensors. A rule gets the node with its real shapes, and the padded operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from exporter import ir
from exporter.errors import Refusal, UnsupportedError
from exporter.ir import DType, Node, Shape, Size, Trait, Value

from ..rewrite import Rewritten
from .lengths import Lengths

_RULES = ir.OpTable[Callable[..., Rewritten]]()


def pad_to_bounds(graph: ir.Graph) -> ir.Graph:
    """Arguments and results are padded too. An argument's padding counts as part of it."""
    lengths, result = Lengths(graph.scope), ir.Graph(graph.scope)
    if not lengths.unknown:
        return graph
    with ir.building(result) as cursor:
        try:
            arguments = []
            for value in graph.inputs:
                shape = lengths.padded(value.shape)
                arguments.append(result.add_input(ir.TensorType(shape, value.dtype), value.name))
                for size, bound in zip(value.shape, shape, strict=True):
                    if lengths.varies(size):
                        lengths.values[str(size)] = ir.constant(bound, DType.I64)
            result.outputs = _run(lengths, graph, arguments)
        except ir.Inexpressible as error:
            refusal = Refusal(cursor.origin.aten or "a cotangent", str(error), str(cursor.origin))
            raise UnsupportedError.listing(
                [refusal], "Try the onnx target, which supports sizes that depend on data."
            ) from error
    return result


def _run(lengths: Lengths, graph: ir.Graph, arguments: Sequence[Value]) -> list[Value]:
    new = {
        value: lengths.fit(given, value.shape) for value, given in zip(graph.inputs, arguments, strict=True)
    }
    for node in graph.nodes:
        ir.cursor().origin = node.origin
        results = _translate(lengths, node, [new[value] for value in node.inputs])
        if results is not None:  # `new_size` only binds a length.
            for value, result in zip(node.outputs, ir.as_values(results), strict=True):
                new[value] = lengths.fit(result, value.shape)
    return [new[value] for value in graph.outputs]


def _translate(lengths: Lengths, node: Node, operands: list[Value]) -> Rewritten:
    op, name = node.op, node.op.name
    if not node.regions and not lengths.varies(*node.symbolic_sizes()):
        return op(*operands, **node.attrs)
    if name in _RULES:
        return _RULES[name](lengths, node, *operands, **node.attrs)
    if op.elementwise:
        return op(*(lengths.fit(operand, node.output.shape) for operand in operands), **node.attrs)
    if node.has(Trait.ROW_WISE) and operands[0].rank > 1:
        rows = {value.shape[0] for value in (node.inputs[0], *node.outputs)}
        elsewhere = [size for value in node.inputs[1:] for size in value.shape] + list(
            node.inputs[0].shape[1:]
        )
        if not lengths.varies(*elsewhere, *(set(node.symbolic_sizes()) - rows)):
            return op(*operands, **node.attrs)
    if (expand := op.expand) is None:
        raise ir.Inexpressible(f"{name} does not support a size that depends on the data")
    expansion = ir.build(lambda *values: expand(*values, **node.attrs), [value.type for value in node.inputs])
    return _run(lengths, expansion, operands)


_RULES("size")(lambda lengths, node, size: lengths.value(size))
_RULES("iota")(lambda lengths, node, length, dtype: ir.iota(lengths.bound(length), dtype))
_RULES("transpose", "cumsum")(lambda lengths, node, x, **attrs: node.op(x, **attrs))


@_RULES("new_size")
def _new_size(lengths: Lengths, node: Node, count: Value, defines: Size) -> None:
    lengths.values[str(defines)] = count


@_RULES("nonzero")
def _nonzero(lengths: Lengths, node: Node, mask: Value, defines: Size) -> Value:
    mask = _reshaped(lengths, mask, node.inputs[0].shape, (node.inputs[0].numel,))
    mask = lengths.mask(mask, (node.inputs[0].numel,), False)
    lengths.values[str(defines)] = ir.reduce_sum(ir.convert(mask, DType.I64))
    return ir.packed_positions(mask)


@_RULES("require")
def _require(lengths: Lengths, node: Node, condition: Value, message: str) -> Value:
    return node.op(lengths.mask(condition, node.inputs[0].shape, True), message=message)


@_RULES("div", "rem")
def _divide(lengths: Lengths, node: Node, a: Value, b: Value) -> Value:
    """Some runtimes stop at an integer division by zero."""
    a, b = (lengths.fit(operand, node.output.shape) for operand in (a, b))
    return node.op(a, b if b.dtype.is_float else lengths.mask(b, node.output.shape, 1))


@_RULES("broadcast")
def _broadcast(lengths: Lengths, node: Node, x: Value, shape: Shape) -> Value:
    wanted = zip(node.inputs[0].shape, shape[len(shape) - x.rank :], strict=True)
    return ir.broadcast(
        lengths.fit(x, [1 if have == 1 else size for have, size in wanted]), lengths.padded(shape)
    )


def _filled(x: Value, axis: int) -> Value:
    """With at least one element along the axis, so that index 0 can be read."""
    return ir.resize_axis(x, axis, ir.smax(x.shape[axis], 1))


def _pick(x: Value, indices: Value, axis: int) -> Value:
    """A `take` whose indices may be anything where the result is padding."""
    x = _filled(x, axis)
    return ir.take(x, ir.clamp(indices, 0, x.shape[axis] - 1), axis)


def _reshaped(lengths: Lengths, x: Value, before: Shape, after: Shape) -> Value:
    old, new = ([size for size in shape if size != 1] for shape in (before, after))
    if old == new:
        return ir.reshape(x, lengths.padded(after))
    flat = ir.flatten(x)
    if not lengths.varies(*old[1:], *new[1:]):  # The real elements come first, in order.
        return ir.reshape(ir.resize_axis(flat, 0, ir.product(lengths.padded(after))), lengths.padded(after))
    shape = lengths.padded(after)
    place = ir.constant(0, DType.I64)
    for axis, size in enumerate(after):
        place = place * lengths.value(size) + ir.positions(shape, axis)
    stored, stride = ir.constant(0, DType.I64), ir.product(())
    for size, bound in zip(reversed(before), reversed(x.shape), strict=True):
        length = ir.maximum(lengths.value(size), 1)
        stored, place, stride = stored + ir.rem(place, length) * stride, place / length, stride * bound
    return _pick(flat, ir.broadcast(stored, shape), 0)


_RULES("reshape")(lambda lengths, node, x, shape: _reshaped(lengths, x, node.inputs[0].shape, shape))


@_RULES("slice")
def _slice(
    lengths: Lengths, node: Node, x: Value, starts: Shape, limits: Shape, steps: Sequence[int]
) -> Value:
    for axis, (start, step, size) in enumerate(zip(starts, steps, node.output.shape, strict=True)):
        if lengths.varies(start):
            x = _pick(x, ir.iota(lengths.bound(size)) * step + lengths.value(start), axis)
        else:
            x = ir.slice_axis(x, axis, ir.smin(start, x.shape[axis]), x.shape[axis], step)
    return x


@_RULES("reverse")
def _reverse(lengths: Lengths, node: Node, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = _pick(x, lengths.value(node.output.shape[axis] - 1) - ir.iota(x.shape[axis]), axis)
    return x


@_RULES("pad")
def _pad(
    lengths: Lengths, node: Node, x: Value, fill: Value, low: Shape, high: Shape, interior: Sequence[int]
) -> Value:
    for axis, (before, after, gap) in enumerate(zip(low, high, interior, strict=True)):
        size, bound = node.inputs[0].shape[axis], lengths.bound(node.output.shape[axis])
        if (before, after, gap) == (0, 0, 0):
            continue
        x = lengths.mask(x, node.inputs[0].shape, fill, [axis])
        x = ir.pad_axis(x, axis, 0, 0, fill, gap)
        if lengths.varies(before):
            place = ir.iota(bound) - lengths.value(before)
            inside = (place >= 0) & (place < lengths.value(size * (gap + 1) - gap))
            x = ir.select(ir.along(inside, axis, x.rank), _pick(x, place, axis), fill)
        else:
            x = ir.resize_axis(ir.pad_axis(x, axis, before, 0, fill), axis, bound, fill)
    return x


@_RULES("concat")
def _concat(lengths: Lengths, node: Node, *parts: Value, axis: int) -> Value:
    shape, sizes = node.output.shape, [value.shape[axis] for value in node.inputs]
    parts = tuple(
        lengths.fit(part, ir.replaced(shape, axis, size)) for part, size in zip(parts, sizes, strict=True)
    )
    if not lengths.varies(*sizes[:-1]):
        return ir.concat(parts, axis)
    steps = place = ir.iota(lengths.bound(shape[axis]))
    for index, (part, size) in enumerate(zip(parts[:-1], sizes, strict=False)):
        past = steps >= lengths.value(sum(sizes[: index + 1]))
        place = ir.select(past, place + lengths.value(part.shape[axis] - size), place)
    return _pick(ir.concat(parts, axis), place, axis)


@_RULES(*(name for name, op in ir.OPS.items() if op.combine))
def _reduce(lengths: Lengths, node: Node, x: Value, **attrs: ir.Attribute) -> Value:
    identity = x.dtype.identity(node.op.combine)
    axes = attrs["axes"] if "axes" in attrs else [attrs["axis"]]
    return node.op(lengths.mask(x, node.inputs[0].shape, identity, axes), **attrs)


@_RULES("sort")
def _sort(lengths: Lengths, node: Node, x: Value, axis: int, descending: bool) -> Rewritten:
    """The sort is stable, so the padding stays behind elements that equal it."""
    last = x.dtype.lowest if descending else math.nan if x.dtype.is_float else x.dtype.highest
    return ir.sort(lengths.mask(x, node.inputs[0].shape, last, [axis]), axis, descending)


@_RULES("matmul")
def _matmul(lengths: Lengths, node: Node, left: Value, right: Value) -> Value:
    first = node.inputs[0].shape
    second = (*first[:-2], first[-1], node.output.shape[-1])
    left = lengths.mask(left, first, 0, [left.rank - 1])
    return left @ lengths.mask(lengths.fit(right, second), second, 0, [right.rank - 2])


@_RULES("take")
def _take(lengths: Lengths, node: Node, x: Value, indices: Value, axis: int) -> Value:
    return _pick(x, indices, axis)


@_RULES("gather")
def _gather(lengths: Lengths, node: Node, x: Value, indices: Value, axis: int) -> Value:
    x = _filled(lengths.fit(x, ir.replaced(node.output.shape, axis, x.shape[axis])), axis)
    return ir.gather(x, ir.clamp(indices, 0, x.shape[axis] - 1), axis)


@_RULES("put", "scatter")
def _write(
    lengths: Lengths, node: Node, x: Value, indices: Value, updates: Value, axis: int, combine: str
) -> Value:
    """The padding is written to one more element, which the result leaves out."""
    whole = node.is_a("put")
    shape = ir.replaced(node.output.shape, axis, node.inputs[1].shape[0 if whole else axis])
    index_shape = node.inputs[1].shape if whole else shape
    indices = lengths.mask(lengths.fit(indices, index_shape), index_shape, x.shape[axis])
    return node.op(
        ir.pad_axis(x, axis, 0, 1), indices, lengths.fit(updates, shape), axis=axis, combine=combine
    )


def _region(lengths: Lengths, region: ir.Graph, like: Sequence[Value]) -> Callable[..., list[Value]]:
    def build(*arguments: Value) -> list[Value]:
        outer = dict(lengths.values)
        results = _run(lengths, region, arguments)
        lengths.values = outer
        return [lengths.fit(result, wanted.shape) for result, wanted in zip(results, like, strict=True)]

    return build


@_RULES("cond")
def _cond(
    lengths: Lengths, node: Node, flag: Value, *operands: Value, then: ir.Graph, otherwise: ir.Graph
) -> Rewritten:
    return ir.cond(
        flag, _region(lengths, then, node.outputs), _region(lengths, otherwise, node.outputs), operands
    )


@_RULES("while")
def _while(lengths: Lengths, node: Node, *operands: Value, test: ir.Graph, body: ir.Graph) -> Rewritten:
    count, decide = len(node.outputs), _region(lengths, test, test.outputs)
    step = _region(lengths, body, node.outputs)
    return ir.while_loop(lambda *state: decide(*state)[0], step, operands[:count], operands[count:])
