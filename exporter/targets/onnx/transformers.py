"""Recognises attention, RMS norms and rotary embeddings where a model spells them out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from exporter import ir, passes
from exporter.ir import DType, Trait, Value
from exporter.passes.broadcasts import unbroadcast
from exporter.passes.folding import constant_of, splat_of
from exporter.passes.patterns import Uses, either_order, operands_of, substitute
from exporter.passes.rewrite import Replacement
from exporter.passes.stored import weight_of

FIRST_OPSET = 23
_DTYPES = (DType.F32, DType.F16, DType.BF16)


def find_transformer_operators(graph: ir.Graph) -> ir.Graph:
    changed = substitute(graph, _MATCHERS)
    return graph if changed is graph else passes.optimize(changed)


def _behind(value: Value, *names: str) -> Value:
    """The value before any of these operations."""
    return _behind(value.node.inputs[0], *names) if value.node and value.node.is_a(*names) else value


def _rms_norm(x: Value, scale: Value, epsilon: float) -> Value:
    wide = ir.convert(x, x.dtype.accumulator)
    squares = ir.reduce_mean(wide * wide, range(x.rank - scale.rank, x.rank), keepdims=True)
    return ir.convert(wide * ir.rsqrt(squares + epsilon), x.dtype) * scale


RMS_NORM = ir.Op(
    "onnx.RMSNormalization",
    lambda x, scale, epsilon: x,
    expand=_rms_norm,
    traits={Trait.COMPOSITE},
    internal=True,
)


def _normalised(value: Value) -> tuple[Value, int, float] | None:
    """For x * rsqrt(mean(x * x) + epsilon): x, how many trailing axes the mean is over, and epsilon."""
    product = value.made_by("mul")
    for x, factor in either_order(product) if product else ():
        root = _behind(factor, "broadcast").made_by("rsqrt")
        total = root and root.inputs[0].made_by("add")
        for term, small in either_order(total) if total else ():
            mean, epsilon = _behind(term, "reshape").made_by("reduce_mean"), splat_of(small)
            if not mean or epsilon is None or operands_of(_square, mean.inputs[0], x.dtype) != [x]:
                continue
            count = len(mean.attrs["axes"])
            if mean.attrs["axes"][0] == x.rank - count and term.shape == x.shape[:-count] + (1,) * count:
                return x, count, epsilon
    return None


def _square(x: Value) -> Value:
    return x * x


def _scaled_norm(node: ir.Node, uses: Uses) -> Replacement | None:
    dtype = node.output.dtype
    for unit, factor in either_order(node):
        found, scale = _normalised(_behind(unit, "convert")), _behind(factor, "broadcast")
        if found and dtype in _DTYPES and scale.shape == found[0].shape[-found[1] :]:
            x = _behind(found[0], "convert") if dtype.is_half else found[0]
            if x.dtype is dtype:
                return functools.partial(RMS_NORM, epsilon=found[2]), (x, scale)
    if dtype is DType.F32 and (found := _normalised(node.output)):
        x, count, epsilon = found
        return lambda x: RMS_NORM(x, ir.full(x.shape[-count:], 1, dtype), epsilon=epsilon), (x,)
    return None


def _rotary(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    half, cos, sin = x.shape[-1] // 2, cos[:, None], sin[:, None]
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    parts = [first * cos - second * sin, second * cos + first * sin]
    return ir.reshape(ir.stack(parts, -1), x.shape) if interleaved else ir.concat(parts, -1)


# x is [batch, heads, length, features], and cos and sin are [batch, length, features / 2].
ROTARY = ir.Op(
    "onnx.RotaryEmbedding",
    lambda x, cos, sin, interleaved: x,
    expand=_rotary,
    traits={Trait.COMPOSITE},
    internal=True,
)


def _halved(first: Value, second: Value, interleaved: bool = False) -> Value | None:
    """The tensor of rank 4 whose last axis splits into these two."""
    cuts = [part.made_by("slice") for part in (first, second)]
    if not (cuts[0] and cuts[1]) or first.rank != 4 or first.shape != second.shape:
        return None
    (whole,), size = cuts[0].inputs, first.shape[3]
    starts = [cut.attrs["starts"][3] - cuts[0].attrs["starts"][3] for cut in cuts if cut]
    steps = {cut.attrs["steps"] for cut in cuts if cut}
    if cuts[1].inputs[0] is not whole or cuts[0].attrs["starts"] != (0,) * 4:
        return None
    if whole.shape[:3] != first.shape[:3] or steps != {(1, 1, 1, 1 + interleaved)}:
        return None
    return whole if starts == [0, 1 if interleaved else size] else None


def _is_start_of(x: Value, whole: Value) -> bool:
    """Partial rotary embeddings turn only the first features."""
    cut = x.made_by("slice")
    is_cut = (
        cut and cut.inputs[0] is whole and cut.attrs["starts"] == (0,) * 4 and set(cut.attrs["steps"]) == {1}
    )
    return x is whole or bool(is_cut)


def _turned(value: Value) -> tuple[Value, bool] | None:
    """For concat(-x2, x1) or its interleaved form: the tensor that x1 and x2 are cut from, and which form."""
    joined = _behind(value, "reshape").made_by("concat")
    if not joined or len(joined.inputs) != 2 or joined.attrs["axis"] != joined.output.rank - 1:
        return None
    interleaved = joined.output.shape == (*value.shape[:-1], value.shape[-1] // 2, 2)
    negated, first = (_behind(part, "reshape") if interleaved else part for part in joined.inputs)
    if not (interleaved or joined.output is value) or not (minus := negated.made_by("neg")):
        return None
    whole = _halved(first, minus.inputs[0], interleaved)
    fits = whole is not None and (*first.shape[:3], first.shape[3] * 2) == value.shape
    return (whole, interleaved) if fits and whole is not None else None


def _repeats_angles(value: Value, interleaved: bool) -> bool:
    """Whether the two elements of each rotated pair are equal, along the last axis."""
    weight, node = weight_of(value), value.node
    if (array := weight.array if weight else constant_of(value)) is not None:
        pairs = (array[..., ::2], array[..., 1::2]) if interleaved else np.split(array, 2, -1)
        return bool(np.array_equal(*pairs))
    if node is None or not node.inputs:
        return False
    source, last = node.inputs[0], value.rank - 1
    if node.is_a("concat") and not interleaved:
        return node.attrs["axis"] == last and node.inputs == (source, source)
    if interleaved and node.is_a("reshape") and source.shape[-2:] == (value.shape[-1] // 2, 2):
        copies = source.made_by("broadcast")
        return bool(copies and copies.inputs[0].shape[-1:] == (1,))
    if node.op.elementwise:
        return all(splat_of(x) is not None or _repeats_angles(x, interleaved) for x in node.inputs)
    keeps_axis = node.is_a("reshape", "broadcast", "slice") or (
        node.is_a("take") and node.attrs["axis"] < source.rank - 1
    )
    return keeps_axis and source.shape[-1:] == value.shape[-1:] and _repeats_angles(source, interleaved)


def _heads_axis(*angles: Value) -> int | None:
    """The axis, 1 or 2, along which the angles only repeat."""
    small = [_behind(value, "broadcast") for value in angles]
    shapes = [(1,) * (4 - value.rank) + value.shape for value in small]
    return next((axis for axis in (1, 2) if all(shape[axis] == 1 for shape in shapes)), None)


def _rotated(x: Value, *angles: Value, heads: int, interleaved: bool) -> Value:
    half, batch, length = x.shape[3] // 2, x.shape[0], x.shape[3 - heads]

    def table(value: Value) -> Value:
        small = unbroadcast(value)
        small = ir.squeeze(value if small is None else small, heads)
        if value.shape[3] != half:
            small = small[..., ::2] if interleaved else small[..., :half]
        return ir.broadcast(small, (batch, length, half))

    turned = ROTARY(ir.swap_axes(x, 1, heads), *map(table, angles), interleaved=interleaved)
    return ir.swap_axes(turned, 1, heads)


def _products(value: Value) -> tuple[tuple[Value, ...], ...]:
    node = value.made_by("mul")
    return either_order(node) if node else ()


def _rotation_by_sum(node: ir.Node, uses: Uses) -> Replacement | None:
    """x * cos + rotate_half(x) * sin."""
    if node.output.rank != 4 or node.output.dtype not in _DTYPES or not isinstance(node.output.shape[3], int):
        return None
    for straight, crossed in either_order(node):
        for turned, sin in _products(crossed):
            if not (found := _turned(turned)):
                continue
            for x, cos in _products(straight):
                heads = _heads_axis(cos, sin)
                if (
                    heads
                    and _is_start_of(x, found[0])
                    and all(_repeats_angles(a, found[1]) for a in (cos, sin))
                ):
                    return functools.partial(_rotated, heads=heads, interleaved=found[1]), (x, cos, sin)
    return None


def _rotation_by_halves(node: ir.Node, uses: Uses) -> Replacement | None:
    """concat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)."""
    if len(node.inputs) != 2 or (node.output.rank, node.attrs["axis"]) != (4, 3):
        return None
    low, high = node.inputs[0].made_by("sub"), node.inputs[1].made_by("add")
    if not (low and high and node.output.dtype in _DTYPES):
        return None
    terms = [set(next(iter(_products(term)), ())) for term in high.inputs]
    for first, cos in _products(low.inputs[0]):
        for second, sin in _products(low.inputs[1]):
            x, heads = _halved(first, second), _heads_axis(cos, sin)
            is_rotation = {second, cos} in terms and {first, sin} in terms
            if x is not None and heads and is_rotation and x.shape == node.output.shape:
                return functools.partial(_rotated, heads=heads, interleaved=False), (x, cos, sin)
    return None


def _readings(scores: Value, depth: int = 2) -> Iterator[tuple[Value, tuple[Value, ...]]]:
    """The scores as themselves, and as a sum of unmasked scores and biases."""
    yield scores, ()
    total = scores.made_by("add") if depth else None
    for term, bias in either_order(total) if total else ():
        yield from ((inner, (*others, bias)) for inner, others in _readings(term, depth - 1))


def _unscaled(scores: Value) -> tuple[Value, float]:
    node = scores.node
    if node is None:
        return scores, 1.0
    if node.is_a("convert") and node.inputs[0].dtype.is_float:
        return _unscaled(node.inputs[0])
    orders = either_order(node) if node.is_a("mul") else [node.inputs] if node.is_a("div") else []
    for term, factor in orders:
        if (number := splat_of(factor)) and 0 < number < np.inf:
            inner, scale = _unscaled(term)
            return inner, scale / number if node.is_a("div") else scale * number
    return scores, 1.0


def _capped_attention(
    query: Value, key: Value, value: Value, *bias: Value, scale: float, softcap: float
) -> Value:
    scores = ir.tanh(ir.attention_scores(query, key, None, scale / softcap)) * softcap
    return ir.matmul(ir.masked_softmax(functools.reduce(ir.add, bias, scores)), value)


CAPPED_ATTENTION = ir.Op(
    "onnx.capped_attention",
    lambda query, key, value, *bias, **_: ir.TensorType(query.shape[:-1] + value.shape[-1:], query.dtype),
    expand=_capped_attention,
    traits={Trait.COMPOSITE},
    internal=True,
)


def without_zeroed_rows(weights: Value) -> Value:
    """The softmax inside `ir.masked_softmax`."""
    choice = weights.made_by("select")
    softmax = choice and splat_of(choice.inputs[1]) == 0 and choice.inputs[2].made_by("softmax")
    test = choice and _behind(choice.inputs[0], "broadcast").made_by("eq")
    if not (softmax and test and splat_of(test.inputs[1]) == -np.inf):
        return weights
    peak = _behind(test.inputs[0], "reshape").made_by("reduce_max")
    axis = softmax.attrs["axis"]
    is_row_peak = peak and peak.inputs == softmax.inputs and peak.attrs["axes"] == (axis,)
    return (
        softmax.output
        if is_row_peak and test.output.shape == ir.replaced(weights.shape, axis, 1)
        else weights
    )


def _attention(node: ir.Node, uses: Uses) -> Replacement | None:
    """softmax(query @ key.mT * scale + bias) @ value, where nothing else needs the weights."""
    (weights, value), dtype = node.inputs, node.output.dtype
    normalised = without_zeroed_rows(_behind(weights, "convert"))
    softmax = normalised.made_by("softmax")
    if not softmax or weights.rank not in (3, 4) or softmax.attrs["axis"] != weights.rank - 1:
        return None
    if dtype not in _DTYPES or uses[weights] > 1 or uses[normalised] > 1:
        return None
    for term, biases in _readings(_behind(softmax.inputs[0], "convert")):
        scores, scale = _unscaled(term)
        op, numbers = ir.OPS["attention"], {"scale": scale}
        if cap := scores.made_by("tanh"):
            scores, inner = _unscaled(cap.inputs[0])
            op, numbers = CAPPED_ATTENTION, {"scale": inner * scale, "softcap": scale}
        product = scores.made_by("matmul")
        if product and scores.dtype is dtype and all(bias.dtype is dtype for bias in biases):
            build = functools.partial(_attend, functools.partial(op, **numbers), node.output.shape)
            return build, (*product.inputs, value, *biases)
    return None


def _attend(
    attention: Callable[..., Value], shape: ir.Shape, query: Value, keys: Value, *rest: Value
) -> Value:
    value, *biases = rest
    operands = (query, ir.swap_axes(keys), value, *([functools.reduce(ir.add, biases)] if biases else []))
    return ir.reshape(attention(*(x if x.rank == 4 else x[:, None] for x in operands)), shape)


_MATCHERS = ir.OpTable(
    mul=[_scaled_norm], add=[_rotation_by_sum], concat=[_rotation_by_halves], matmul=[_attention]
)
