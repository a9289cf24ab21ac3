"""IR-level cases for every operation, and the means to run them on any target and runtime.

`CASES` maps a group's name to its cases. `check(target, runtime, cases)` puts all the cases into one module,
so that a group costs one compilation, and compares each result with the IR's interpreter.
`python -m tests.exporter.targets.ir_cases TARGET RUNTIME [GROUP...]` runs them all, where that is
too slow for a test.
"""

import functools
import sys

import numpy as np

from exporter import ir
from exporter.ir import DType
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets.ir_checking import (
    SIZES,
    Case,
    Input,
    artifact_of,
    check,
    difference,
    failures,
    graph_of,
)

__all__ = ["CASES", "SIZES", "Case", "Input", "artifact_of", "check", "difference", "failures", "graph_of"]

F16, BF16, F32, F64 = FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)
U8, I8, I16, I32, I64 = INTEGERS = (DType.U8, DType.I8, DType.I16, DType.I32, DType.I64)
BOOL = DType.BOOL
NAN, INF = np.nan, np.inf
CASES: dict[str, list[Case]] = {}


def case(group, name, function, *inputs, exact=False):
    suffix = f"[{inputs[0].dtype}]" if inputs else ""
    CASES.setdefault(group, []).append(Case(name + suffix, function, inputs, exact))


def rand(*shape, dtype=F32):
    return Input(shape, dtype)


def given(values, dtype=F32):
    return Input(np.shape(values), dtype, values)


def indices(*shape, below, dtype=I64):
    return Input(shape, dtype, below=below)


def pairs(values, dtype):
    """Two inputs that hold every pair of the values."""
    return [given(side.ravel(), dtype) for side in np.meshgrid(np.array(values), np.array(values))]


def _floats(dtype):
    group = f"elementwise-{dtype}"
    edges = [NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-3, -1e-3, 3.0, 9.0, -20.0]
    for name in "exp expm1 log log1p sqrt rsqrt sin cos tan tanh logistic erf erfc".split():  # noqa: SIM905
        case(group, name, getattr(ir, name), given(edges, dtype))
    for name in ("floor", "ceil", "round_", "neg", "abs_"):
        case(group, name, getattr(ir, name), given(edges, dtype), exact=True)
    both = pairs([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 7.25], dtype)
    for name in "add sub mul div rem pow_ atan2 maximum minimum eq ne lt le gt ge".split():  # noqa: SIM905
        case(group, name, getattr(ir, name), *both)
    fixed = (5, -2, 2.5, -1.5, 0)
    case(
        group, "pow_ fixed", lambda x: [ir.pow_(2, x), *(ir.pow_(x, it) for it in fixed)], given(edges, dtype)
    )
    case(group, "sign_bit", ir.sign_bit, given(edges, dtype))
    case(group, "select", lambda a, b: ir.select(a < b, a, b), *both, exact=True)
    case(group, "scalar", lambda x: x * 2 + 1, rand(dtype=dtype))
    case(group, "gelu", lambda x: [ir.gelu(x), ir.gelu(x, True)], rand(9, dtype=dtype))


def _integers(dtype):
    group = f"elementwise-{dtype}"
    both = pairs([dtype.lowest, dtype.highest, 0, 1, -1, 7, -7, 100], dtype)
    for name in "add sub mul maximum minimum and_ or_ xor eq ne lt le gt ge".split():  # noqa: SIM905
        case(group, name, getattr(ir, name), *both)
    for name in ("neg", "abs_", "not_"):
        case(group, name, getattr(ir, name), both[0])
    for name in ("div", "rem", "floor_divide", "modulo"):
        case(group, name, getattr(ir, name), *pairs([dtype.highest, 1, -1, 7, -7, 2, -100], dtype))
    shifts = given([-100, -1, 5, dtype.highest, -8], dtype), given([0, dtype.bits - 1, 2, 3, 1], dtype)
    for name in ("shift_left", "shift_right", "shift_right_logical"):
        case(group, name, getattr(ir, name), *shifts)
    case(group, "select", lambda a, b: ir.select(a < b, a, b), *both)


def _conversions():
    for name in ("and_", "or_", "xor", "eq", "ne"):
        case("elementwise-bool", name, getattr(ir, name), *pairs([True, False], BOOL))
    case("elementwise-bool", "not", lambda a, b: ir.select(a, ~b, b), *pairs([True, False], BOOL))
    for source in ir.COMPUTED_DTYPES:
        values = [0.0, -0.0, 0.4, 1.0, 2.0, 2.7, 100.9] if source.is_float else [0, 1, 2, -1, 100, -128, 258]
        for dtype in ir.COMPUTED_DTYPES:
            case("convert", f"to {dtype}", functools.partial(ir.convert, dtype=dtype), given(values, source))
    case("convert", "negative", lambda x: ir.convert(x, I32), given([-0.9, -1.5, -2.5, -100.2]))
    case("convert", "nan", lambda x: ir.convert(x, BOOL), given([NAN, INF, -0.0]))
    case("convert", "overflow", lambda x: ir.convert(x, F16), given([1e6, -1e6, NAN, 2049.0]), exact=True)
    for dtype in (F16, BF16):
        narrowed = functools.partial(ir.convert, dtype=dtype)
        case("convert", f"via {dtype}", lambda x, f=narrowed: ir.convert(f(x), F32), rand(8), exact=True)
    for source, dtype in ((F32, I32), (F64, I64), (F16, I16), (BF16, I16), (I8, U8)):
        case("convert", "bitcast", functools.partial(ir.bitcast, dtype=dtype), rand(5, dtype=source))
    case(
        "convert", "bitcast", lambda x: ir.bitcast(x, F32), given([0x3F800000, -0x40000000], I32), exact=True
    )


def _shapes(dtype):
    def add(name, function, *inputs):
        case("shape", name, function, *inputs, exact=True)

    x = rand(2, 3, 4, dtype=dtype)
    table = Input((3, 40), dtype).array(np.random.default_rng(0), {})
    add("identity", lambda x: [x, x], x)
    add("constant", lambda x: [ir.constant(table), ir.constant(table[0, :3]), ir.full_like(x, 1)], x)
    add("reshape", lambda x: [ir.reshape(x, (4, 6)), ir.flatten(x), ir.unsqueeze(x, 1)], x)
    add("scalar", lambda x: [ir.reshape(x, (1, 1)), ir.broadcast(x, (2, 3))], rand(dtype=dtype))
    add("transpose", lambda x: ir.transpose(x, (2, 0, 1)), x)
    add("broadcast", lambda x: ir.broadcast(x[:, None, :1], (2, 2, 5, 3, 4)), x)
    add("slice", lambda x: [x[1:, ::2, 1:4:2], x[1, 2, 3]], x)
    add(
        "pad",
        lambda x: [ir.pad(x, (0, 1, 2), (1, 0, -1), 1), ir.pad(x, (0, 1, 0), (0, 0, 2), 0, (1, 0, 2))],
        x,
    )
    add("pad by value", lambda x, fill: ir.pad(x, (1, 0, 0), (0, 0, 1), fill), x, rand(dtype=dtype))
    add("concat", lambda x, y: ir.concat([x, y, x], 1), x, rand(2, 1, 4, dtype=dtype))
    add("reverse", lambda x: ir.reverse(x, (0, 2)), x)
    add("reverse a vector", lambda x: ir.reverse(ir.flatten(x), (0,)), x)
    if dtype is not BOOL:
        add("iota", lambda x: ir.iota(300, dtype), x)


def _reductions(dtype):
    x = rand(3, 4, 5, dtype=dtype)
    for name in ("reduce_sum", "reduce_max", "reduce_min"):
        function = getattr(ir, name)
        case("reduce", name, lambda x, f=function: [f(x, 1), f(x, (0, 2), True), f(x)], x)
    case("reduce", "reduce_prod", lambda x: ir.reduce_prod(x, 1), x)
    case("reduce", "any", lambda x: [ir.reduce_any(x > 1, 1), ir.reduce_all(x > 0, 0)], x)
    case("reduce", "cumsum", lambda x: [ir.cumsum(x, 0), ir.cumsum(x, 2)], x)
    if dtype.is_float:
        ties = [[1, NAN, 3, NAN, -INF], [0.0, -0.0, 0.0, -1, -1], [INF, 2, INF, -NAN, 2], [-INF] * 5]
        case("reduce", "mean", lambda x: ir.reduce_mean(x, (1, 2)), x)
        case("reduce", "long sum", lambda x: [ir.reduce_sum(x), ir.cumsum(x, 0)], given([9.0] * 300, dtype))
    else:
        ties = [[1, 5, 3, 5, dtype.lowest], [0, 0, 0, -1, -1], [dtype.highest, 2, dtype.highest, 1, 2]]
    ties = given(ties, dtype)
    case("reduce", "extremes", lambda x: [ir.reduce_max(x, 1), ir.reduce_min(x, 1)], ties)
    case("reduce", "arg", lambda x: [ir.argmax(x, 1), ir.argmin(x, 1), ir.argmax(x, 0)], ties)
    case("sort", "sort", lambda x: [*ir.sort(x, 1), *ir.sort(x, 1, True), *ir.sort(x, 0)], ties, exact=True)
    case("sort", "top_k", lambda x: [*ir.top_k(x, 1, 2), *ir.top_k(x, 1, 3, False)], ties)


def expanded_scatter(combine):
    return lambda x, places, updates: ir.scatter(x, ir.broadcast(places, updates.shape), updates, 1, combine)


def _indexing(dtype):
    def add(name, function, *inputs):
        case("indexing", name, function, rand(3, 4, 2, dtype=dtype), *inputs)

    add("take", lambda x, i: [ir.take(x, i, 0), ir.take(x, i, 1)], indices(2, 5, below=3))
    add("take one", lambda x, i: ir.take(x, i, 2), indices(below=2, dtype=I32))
    add("gather", lambda x, i: ir.gather(x, i, 1), indices(3, 6, 2, below=4))
    add("put", lambda x, i, u: ir.put(x, i, u, 1), given([3, 0], I32), rand(3, 2, 2, dtype=dtype))
    distinct = given(np.arange(12).reshape(3, 2, 2) % 4, I64)
    add("scatter", lambda x, i, u: ir.scatter(x, i, u, 1), distinct, rand(3, 2, 2, dtype=dtype))
    add("expanded set", expanded_scatter("set"), given([[3], [0]], I64), rand(3, 2, 2, dtype=dtype))
    if dtype is not BOOL:
        add("expanded add", expanded_scatter("add"), indices(3, 5, 1, below=4), rand(3, 5, 2, dtype=dtype))
        add("expanded along", expanded_scatter("add"), indices(3, 1, 1, below=4), rand(3, 5, 2, dtype=dtype))
    for combine in ("add", "mul", "max", "min") if dtype is not BOOL else ():
        updates = rand(3, 5, 2, dtype=dtype)
        put, scatter = (functools.partial(it, axis=1, combine=combine) for it in (ir.put, ir.scatter))
        add(f"put {combine}", put, indices(5, below=4), updates)
        add(f"scatter {combine}", scatter, indices(3, 5, 2, below=4), updates)
        if dtype.is_float:
            inputs = given([NAN, 1, 2], dtype), given([0, 1, 1], I64), given([5, NAN, 3], dtype)
            case(
                "indexing", f"nan {combine}", functools.partial(ir.scatter, axis=0, combine=combine), *inputs
            )
    if dtype.is_half:
        inputs = given([0.0], dtype), given([0] * 300, I64), given([9.0] * 300, dtype)
        case("indexing", "many adds", functools.partial(ir.put, combine="add"), *inputs)


def _matrices(dtype):
    def add(name, function, *shapes):
        case("matrix", name, function, *(rand(*shape, dtype=dtype) for shape in shapes))

    add("matmul", ir.matmul, (3, 4), (4, 5))
    add("batched", ir.matmul, (2, 3, 2, 4), (2, 3, 4, 5))
    add("shared right", ir.matmul, (2, 3, 4), (4, 5))
    add("shared left", ir.matmul, (3, 4), (2, 4, 5))
    add("transposed", lambda a, b: ir.swap_axes(a) @ ir.swap_axes(b), (4, 3), (5, 4))
    add(
        "heads",
        lambda q, k: ir.swap_axes(q, 1, 2) @ ir.transpose(k, (0, 2, 3, 1)),
        (2, 3, 2, 4),
        (2, 5, 2, 4),
    )
    add("merged rows", lambda a, b: ir.reshape(a, (6, 4)) @ ir.flatten(b, 1), (2, 3, 4), (4, 2, 2))
    add("swapped rows", lambda a, b: ir.reshape(ir.swap_axes(a, 0, 1), (6, 4)) @ b, (2, 3, 4), (4, 2))
    add("merged depth", lambda a, b: ir.flatten(a, 1) @ ir.reshape(b, (6, 4)), (5, 2, 3), (3, 2, 4))
    add(
        "merged batch",
        lambda a, b: ir.reshape(a, (6, 2, 4)) @ ir.reshape(b, (6, 4, 1)),
        (2, 3, 2, 4),
        (2, 3, 4),
    )
    if dtype.is_float:
        add("linear", lambda x, w, b: ir.linear(x, w, b, transposed=True), (2, 3, 4), (5, 4), (5,))
        add("widened", lambda a, b: ir.convert(a, F32) @ ir.convert(b, F32), (3, 4), (4, 5))
        case("matrix", "long sum", ir.matmul, given([[3.0] * 300], dtype), given([[3.0]] * 300, dtype))


def _layers(dtype):
    def add(name, function, *shapes):
        case("layers", name, function, *(rand(*shape, dtype=dtype) for shape in shapes))

    add("softmax", lambda x: [ir.softmax(x, 1), ir.log_softmax(x, 2)], (2, 3, 4))
    add("layer_norm", lambda x, w, b: ir.layer_norm(x, w, b, 1e-5), (2, 3, 4), (3, 4), (3, 4))
    add("batch_norm", lambda x, a, b, c: ir.batch_norm(x, a, b, c, ir.abs_(a), 0.1), (2, 3, 4), *[(3,)] * 3)
    heads = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6)
    add("attention", lambda q, k, v: ir.attention(q, k, v, None, 0.5), *heads)
    hidden = np.where(np.tri(3, 5, -1), 0, -INF)
    add("masked", lambda q, k, v: ir.attention(q, k, v, ir.constant(hidden, dtype), 0.5), *heads)


def _convolutions(group, x, kernel, groups=1, **geometry):
    """A convolution, and both its gradients."""
    spatial = len(kernel)
    geometry = {"strides": (1,) * spatial, "dilations": (1,) * spatial, "groups": groups, **geometry}
    padding = geometry.pop("padding", ((0, 0),) * spatial)

    def function(x, weight, bias):
        y, biased = (ir.conv(x, weight, it, padding=padding, **geometry) for it in (None, bias))
        crop = [low for low, _ in padding]
        back = ir.conv_transpose(y, weight, crop=crop, size=x.shape[2:], **geometry)
        return biased, back, ir.conv_weight_grad(x, y, kernel=kernel, padding=padding, **geometry)

    weight, bias = rand(4, x.shape[1] // groups, *kernel, dtype=x.dtype), rand(4, dtype=x.dtype)
    case(group, f"conv {kernel} {padding} {geometry}", function, x, weight, bias)


def _pools(group, x, *geometry):
    pools = (ir.max_pool, ir.max_pool_indices, *[ir.avg_pool] * x.dtype.is_float)
    case(group, f"pools {geometry}", lambda x: [pool(x, *geometry) for pool in pools], x)


def _windows():
    for dtype in (*FLOATS, I64):
        _convolutions("conv", rand(2, 2, 6, 5, dtype=dtype), (3, 2), strides=(2, 1), padding=((1, 1), (0, 1)))
    _convolutions("conv", rand(2, 3, 8), (3,), strides=(2,), dilations=(2,))
    _convolutions("conv", rand(1, 1, 4, 5), (3, 1), strides=(2, 5))  # One window, and something left over.
    _convolutions("conv", rand(1, 2, 4), (1,), strides=(3,), padding=((2, 3),))
    _convolutions("conv", rand(2, 6, 7), (2,), groups=2, strides=(2,))
    _convolutions("conv", rand(1, 4, 5, 4), (3, 3), groups=4, padding=((1, 1), (1, 1)))
    _convolutions("conv", rand(2, 2, 5, 5), (2, 2), groups=2, dilations=(2, 1), strides=(1, 2))
    _convolutions("conv", rand(1, 2, 3, 4, 3), (2, 2, 1), strides=(1, 2, 2))
    _convolutions("conv", rand(1, 2, 3, 3, 3), (2, 1, 2), groups=2)
    longer = functools.partial(
        ir.conv_transpose, strides=(2,), crop=(1,), dilations=(1,), groups=1, size=(9,)
    )
    case("conv", "extended transpose", longer, rand(2, 3, 4), rand(3, 2, 2), rand(2))
    for dtype in (*FLOATS, I32, U8):
        _pools("pool", rand(2, 2, 6, 5, dtype=dtype), (3, 2), (2, 1), ((1, 1), (0, 1)))
    _pools("pool", rand(1, 1, 4), (2,), (3,))
    _pools("pool", rand(1, 2, 9), (3,), (2,), ((1, 2),), (2,))
    _pools("pool", rand(1, 1, 4, 3, 4), (2, 2, 2), (2, 1, 2))
    _pools("pool", rand(1, 2, 8, 9), (7, 7), (1, 2), ((1, 0), (0, 0)))
    _pools("pool", given([[[1, NAN, NAN, 2, 2, -INF, -INF, -INF]]]), (2,), (1,), ((1, 1),))


def _branch(x, y):
    return ir.cond(ir.reduce_sum(x) > 0, lambda a, b: [a + b, a], lambda a, b: [a * b, ir.exp(b)], [x, y])


def _loop(x, y):
    def step(index, total, rows):
        return total * 0.5 + ir.take(rows, index, 0) + ir.reduce_mean(rows, 0)

    return ir.for_loop(y.shape[0], step, [x], [y])


def _collatz(start):
    def step(value, count):
        (following,) = ir.cond(ir.eq(value & 1, 0), lambda it: it / 2, lambda it: it * 3 + 1, [value])
        return following, count + 1

    return ir.while_loop(lambda value, _: value > 1, step, [start, ir.constant(0, I32)])


def _control():
    case("control", "then", _branch, given([1.0, 2.0]), rand(2))
    case("control", "otherwise", _branch, given([1.0, -2.0]), rand(2))
    case("control", "for", _loop, rand(3), rand(4, 3))
    case("control", "nested", _collatz, given(6, I64))
    case("control", "no turn", _collatz, given(1, I64))


def _empty():
    none, some = rand(3, 0), rand(3, 2)
    case("empty", "elementwise", lambda x: [ir.exp(x) + x, ir.swap_axes(x), x], none)
    for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_mean"):
        function = getattr(ir, name)
        case("empty", name, lambda x, f=function: [f(x, 1), f(x, 0)], none)
    case("empty", "integer max", lambda x: ir.reduce_max(x, 1), rand(3, 0, dtype=I32))
    case("empty", "matmul", ir.matmul, none, rand(0, 2))
    case("empty", "pad", lambda x: ir.pad(x, (0, 1), (1, 1), 2.0), none)
    case("empty", "concat", lambda x, y: ir.concat([x, y], 1), none, some)
    case("empty", "slice", lambda x: x[:, 1:1], some)
    case("empty", "sort", lambda x: [*ir.sort(x, 1), ir.cumsum(x, 1), ir.softmax(x, 1)], none)
    case("empty", "take", lambda x, i: ir.take(x, i, 1), some, indices(0, below=1))
    case("empty", "put", lambda x, i, u: ir.put(x, i, u, 1, "add"), some, indices(0, below=1), none)
    case("empty", "scatter", lambda x, i, u: ir.scatter(x, i, u, 1), some, indices(3, 0, below=1), none)
    _convolutions("empty", rand(0, 2, 4), (2,))


def _liberties():
    """What compilers are tempted to rewrite or to approximate."""
    case(
        "liberties",
        "whole quotient",
        lambda x: [ir.floor(x / 41), ir.convert(x / 47, I32)],
        given([41, 47, 82]),
    )
    case("liberties", "overflow", lambda x: ir.log(ir.exp(x)), given([200, -200, 1]))
    case("liberties", "absorbed", lambda x: (x + 1e8) - 1e8, given([0.3, -3.0]))
    case("liberties", "masked nan", lambda x: ir.convert(x > 0, F32) * x, given([NAN, -INF, 1]))
    angles = [0.49, 0.5, 3.1415927, -100.5, 2047.0, 6e4, 1e10, -3e19, 3e38]
    case("liberties", "far angles", lambda x: [ir.sin(x), ir.cos(x)], given(angles))
    long = np.arange(2 * 4096, dtype=np.float32).reshape(2, -1)
    long[0, 77] = NAN
    case("liberties", "long extremes", lambda x: [ir.reduce_max(x, 1), ir.reduce_min(x, 1)], given(long))


def _sizes(x):
    n, m = x.shape
    sizes = (n * m + 1, (m - 9) // 2, m % 3, ir.smin(n, 4), ir.smax(n, m - 5), m // n)
    return [x * m, *map(ir.constant, sizes)]


def _set_reversed(x):
    places = x.shape[0] - 1 - ir.iota(x.shape[0] - 1)
    spread = ir.broadcast(places[:, None], x[1:].shape)
    return ir.put(x, places, x[1:] * 2, 0), ir.scatter(x, spread, x[1:] * 2, 0)


def _dynamic():
    def add(name, function, *inputs):
        case("dynamic", name, function, *(inputs or [rand("n", "m")]))

    add("sizes", _sizes)
    add("broadcast", lambda x, y: [ir.tanh(x) * y + 1, x[:, :1] > x], rand("n", "m"), rand("m"))
    add("iota", lambda x: ir.positions(x.shape, 0) < ir.positions(x.shape, 1))
    add("reshape", lambda x: [ir.flatten(x), ir.reshape(x, (x.shape[1], 2, -1, 2))], rand("n", "m", 4))
    add("transpose", lambda x: ir.reverse(ir.swap_axes(x), (0,)))
    add("slice", lambda x: [x[:, 1:], x[-1], x[:, ::2], x[:, -3:], x[0, :2]])
    add("pad", lambda x: [ir.pad(x, (1, 0), (0, 2), 3.0, (0, 1)), ir.pad_axis(x, 1, x.shape[0], 0)])
    add("concat", lambda x, y: ir.concat([x, y, x], 1), rand("n", "m"), rand("n", 2))
    add("reduce", lambda x: [ir.reduce_mean(x, 1), ir.reduce_max(x), ir.argmin(x, 1), ir.softmax(x, 1)])
    add("cumsum", lambda x: ir.cumsum(x, 1))
    add("sort", lambda x: [*ir.sort(x, 1), *ir.top_k(x, 1, x.shape[1] - 2)])
    add("matmul", lambda x, w: ir.linear(x, w) @ ir.swap_axes(x), rand("n", "m", 4), rand(4, 4))
    add("take", lambda x, i: ir.take(x, i, 1), rand("n", "m"), indices("n", 2, below=4))
    add("embedding", ir.take, rand(6, 3), indices("n", "m", below=6))
    add("gather", lambda x, i: ir.gather(x, i, 1), rand("n", 5), indices("n", "m", below=5))
    add("put", lambda x, i: ir.put(x, i, x, 1, "add"), rand("n", "m"), indices("m", below=4))
    add("scatter", lambda x, i: ir.scatter(x, i, x, 1, "add"), rand("n", "m"), indices("n", "m", below=4))
    add("put max", lambda x, i: ir.put(x, i, x, 1, "max"), rand("n", "m"), indices("m", below=4))
    add("set", _set_reversed)
    add("whole quotient", lambda x: ir.floor(ir.round_(x * 3) * 41 / 41))
    add("may be empty", lambda x: [x[1:] * 2, ir.reduce_sum(x[1:], 0), ir.swap_axes(x[1:]) @ x[1:]])
    add("empty gather", lambda x, i: ir.gather(x[1:], i[1:], 1), rand("n", 5), indices("n", 2, below=5))
    add("cond", _branch, rand("n", "m"), rand("n", "m"))
    add("loop", _loop, rand("m"), rand("n", "m"))
    _convolutions("dynamic", rand("n", 2, "m"), (3,), strides=(2,), padding=((1, 1),))
    _convolutions("dynamic", rand("n", 4, 4, 3), (2, 2), groups=2)
    _pools("dynamic", rand("n", 2, "m"), (3,), (2,), ((1, 1),))


for _dtype in FLOATS:
    _floats(_dtype)
    _layers(_dtype)
for _dtype in INTEGERS:
    _integers(_dtype)
for _dtype in (F32, BF16, F64, I64, U8, BOOL):
    _shapes(_dtype)
    _indexing(_dtype)
for _dtype in (*FLOATS, I64, I32, I8, U8):
    _reductions(_dtype)
    _matrices(_dtype)
for _add_cases in (_conversions, _windows, _control, _empty, _liberties, _dynamic):
    _add_cases()


if __name__ == "__main__":
    target_name, runtime_name, *groups = sys.argv[1:]
    chosen = get_target(target_name), get_runtime(runtime_name, target_name)
    lines = [line for group in groups or CASES for line in failures(*chosen, CASES[group])]
    sys.exit("\n".join(lines) or None)
