"""Local rewrites that keep every result as it is, bit for bit or up to the sign of a zero."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir
from exporter.ir import Trait

from .broadcasts import unbroadcast
from .folding import splat_of
from .reshapes import kept_axes
from .rewrite import Rewritten

_MOST_PARTS_SEARCHED = 64  # Unbinding a long stack would otherwise take quadratic time.
_RULES = ir.OpTable[Callable[..., Rewritten]]()
# The result for two equal integer operands. For `mul` and `and`, the result when one operand is zero.
_WITH_ITSELF = ir.OpTable(
    {"eq": 1, "le": 1, "ge": 1, "ne": 0, "lt": 0, "gt": 0, "sub": 0, "xor": 0, "mul": 0, "and": 0}
)


def simplify(node: ir.Node) -> Rewritten:
    """A rewrite rule: simpler results for the node, or None."""
    rule = _RULES.get(node.op.name)
    result = rule(node, *node.inputs) if rule else None
    result = _whatever_the_integer(node) if result is None and node.op.name in _WITH_ITSELF else result
    return _compute_before_broadcast(node) if result is None and node.op.elementwise else result


def _whatever_the_integer(node: ir.Node) -> Rewritten:
    (a, b), name = node.inputs, node.op.name
    if a.dtype.is_float:
        return None
    if node.is_a("mul", "and"):
        return ir.full_like(a, 0) if 0 in (splat_of(a), splat_of(b)) else None
    return ir.full_like(node.output, _WITH_ITSELF[name]) if a is b else None


def _compute_before_broadcast(node: ir.Node) -> Rewritten:
    sources = [value.made_by("broadcast") for value in node.inputs]
    small = [source.inputs[0] for source in sources if source]
    if len(small) < len(sources):
        return None
    shape = ir.broadcast_shapes(*(value.shape for value in small))
    if shape == node.output.shape:
        return None
    return ir.broadcast(
        node.op(*(ir.broadcast(value, shape) for value in small), **node.attrs), node.output.shape
    )


def _moves(name: str) -> Callable[[Callable[..., Rewritten]], Callable[..., Rewritten]]:
    """Moving the elements of a tensor that is filled with one number changes only its shape."""

    def register(rule: Callable[..., Rewritten]) -> Callable[..., Rewritten]:
        def move(node: ir.Node, x: ir.Value) -> Rewritten:
            source = x.made_by("broadcast")
            if source and source.inputs[0].numel == 1:
                return ir.broadcast(ir.reshape(source.inputs[0], ()), node.output.shape)
            return rule(x, node.output.shape, **{k: v for k, v in node.attrs.items() if k != "shape"})

        return _RULES(name)(move)

    return register


@_moves("reshape")
def _reshape(x: ir.Value, shape: ir.Shape) -> Rewritten:
    if inner := x.made_by("reshape"):
        return ir.reshape(inner.inputs[0], shape)
    small = unbroadcast(x)
    if small is None or kept_axes(x.shape, shape) is None:
        return None
    stored = (have for have, size in zip(small.shape, x.shape, strict=True) if size != 1)
    return ir.broadcast(ir.reshape(small, [1 if size == 1 else next(stored) for size in shape]), shape)


@_moves("transpose")
def _transpose(x: ir.Value, shape: ir.Shape, permutation: tuple[int, ...]) -> Rewritten:
    if inner := x.made_by("transpose"):
        return ir.transpose(inner.inputs[0], [inner.attrs["permutation"][axis] for axis in permutation])
    if (small := unbroadcast(x)) is not None:
        return ir.broadcast(ir.transpose(small, permutation), shape)
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    return ir.reshape(x, shape) if moved == sorted(moved) else None


@_moves("reverse")
def _reverse(x: ir.Value, shape: ir.Shape, axes: tuple[int, ...]) -> Rewritten:
    inner = x.made_by("reverse")
    return ir.reverse(inner.inputs[0], list({*axes} ^ {*inner.attrs["axes"]})) if inner else None


def _shifted_slice(
    x: ir.Value, shift: ir.Shape, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]
) -> ir.Value:
    first, last = ([a + b for a, b in zip(ends, shift, strict=True)] for ends in (starts, limits))
    return ir.slice_(x, first, last, steps)


def _slice_of_padded(
    pad: ir.Node, shape: ir.Shape, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]
) -> Rewritten:
    """A slice that takes only the padding, or none of it."""
    (x, fill), lows = pad.inputs, pad.attrs["low"]
    if any(pad.attrs["interior"]) or not ir.is_static((*x.shape, *lows, *starts, *limits)):
        return None
    spans = [(a - low, b - low, n) for a, b, low, n in zip(starts, limits, lows, x.shape, strict=True)]
    if any(limit <= 0 or start >= size for start, limit, size in spans):
        return ir.broadcast(fill, shape)
    if all(start >= 0 and limit <= size for start, limit, size in spans):
        return _shifted_slice(x, tuple(-low for low in lows), starts, limits, steps)
    return None


@_moves("slice")
def _slice(
    x: ir.Value, shape: ir.Shape, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]
) -> Rewritten:
    if (inner := x.made_by("slice")) and set(inner.attrs["steps"]) == {1}:
        return _shifted_slice(inner.inputs[0], inner.attrs["starts"], starts, limits, steps)
    if inner := x.made_by("pad"):
        return _slice_of_padded(inner, shape, starts, limits, steps)
    if inner := x.made_by("concat"):
        axis = inner.attrs["axis"]
        offset: ir.Size = 0
        for part in inner.inputs[:_MOST_PARTS_SEARCHED]:
            if (starts[axis], limits[axis]) == (offset, offset + part.shape[axis]):
                return _shifted_slice(part, ir.replaced((0,) * x.rank, axis, -offset), starts, limits, steps)
            offset += part.shape[axis]
    return None


@_RULES("pad")
def _pad(node: ir.Node, x: ir.Value, fill: ir.Value) -> Rewritten:
    if splat_of(x) is not None and splat_of(x) == splat_of(fill):
        return ir.broadcast(fill, node.output.shape)
    gaps = tuple(0 if size == 1 else gap for size, gap in zip(x.shape, node.attrs["interior"], strict=True))
    return (
        ir.pad(x, node.attrs["low"], node.attrs["high"], fill, gaps)
        if gaps != node.attrs["interior"]
        else None
    )


@_RULES("neg", "not")
def _undo(node: ir.Node, x: ir.Value) -> Rewritten:
    inner = x.made_by(node.op.name)
    return inner.inputs[0] if inner else None


def _is_position(x: ir.Value) -> bool:
    while x.node is not None and x.node.is_a("reshape", "broadcast", "transpose", "slice"):
        x = x.node.inputs[0]
    return x.dtype is ir.DType.I64 and x.made_by("iota") is not None


@_RULES("lt", "ge")
def _compare_position(node: ir.Node, a: ir.Value, b: ir.Value) -> Rewritten:
    """Masks are often indexed by `arange`, and each index is tested for being negative."""
    if splat_of(b) == 0 and _is_position(a):
        return ir.full(a.shape, node.is_a("ge"), ir.DType.BOOL)
    return None


@_RULES("attention")
def _drop_empty_mask(
    node: ir.Node, query: ir.Value, key: ir.Value, value: ir.Value, *bias: ir.Value
) -> Rewritten:
    return node.op(query, key, value, **node.attrs) if bias and splat_of(bias[0]) == 0 else None


@_RULES("broadcast")
def _broadcast(node: ir.Node, x: ir.Value) -> Rewritten:
    inner = x.made_by("broadcast")
    return ir.broadcast(inner.inputs[0], node.output.shape) if inner else None


def _holds_every_value(wide: ir.DType, narrow: ir.DType) -> bool:
    if narrow is ir.DType.BOOL:
        return True
    same_kind = wide.is_float == narrow.is_float and wide is not ir.DType.BOOL
    return same_kind and wide.bits > narrow.bits


@_RULES("convert")
def _convert(node: ir.Node, x: ir.Value) -> Rewritten:
    inner = x.made_by("convert")
    if inner and _holds_every_value(x.dtype, inner.inputs[0].dtype):
        return ir.convert(inner.inputs[0], node.output.dtype)
    return None


_IDENTITIES = ir.OpTable({"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0})


@_RULES(*_IDENTITIES, "and")
def _drop_identity(node: ir.Node, a: ir.Value, b: ir.Value) -> Rewritten:
    name = node.op.name
    identity = _IDENTITIES.get(name, True if a.dtype is ir.DType.BOOL else -1)
    if splat_of(b) == identity:
        return a
    return b if not node.is_a("sub", "div") and splat_of(a) == identity else None


@_RULES("select")
def _select(node: ir.Node, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> Rewritten:
    if (known := splat_of(condition)) is not None:
        return chosen if known else otherwise
    inner = condition.made_by("not")
    return ir.select(inner.inputs[0], otherwise, chosen) if inner else None


@_RULES(*(name for name, op in ir.OPS.items() if Trait.REDUCTION in op.traits))
def _reduce(node: ir.Node, x: ir.Value) -> Rewritten:
    return (
        ir.reshape(x, node.output.shape) if all(x.shape[axis] == 1 for axis in node.attrs["axes"]) else None
    )
