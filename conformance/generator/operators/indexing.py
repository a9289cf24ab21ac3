"""Subscripts, gathers and scatters. Indices repeat only where PyTorch says what that means."""

from __future__ import annotations

from ..declare import Family
from ..draft import Draft
from ..parts import Shape
from ..values import Domain, Value

read = Family("indexing", kinds="fib", ranks=range(1, 6), exact=True, nonfinite=True)
adding = read.where(kinds="fi", exact=False)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def basic_subscript(d: Draft, x: Value) -> str:
    parts = []
    for _ in range(d.integer(1, min(x.rank, 3))):
        parts.append(d.pick(":", "1:", ":2", "::2", "0", "-1", ":-1", "1::2", "-2:", "::3", "1:9", ":, None"))
    return "..., " * d.one_in(3) + ", ".join(parts)


def positions(d: Draft, x: Value, axis: int) -> Value:
    return d.index([d.size()], x.shape[axis])


read("Tensor.__getitem__", lambda d, x: f"{x}[{basic_subscript(d, x)}]")
read("index_select", lambda d, x: (x, (axis := d.axis(x)), positions(d, x, axis)))
read(
    "index_fill", lambda d, x: (x, (axis := d.axis(x)), d.distinct_index([1], 0, x.shape[axis]), d.scalar(x))
)
read("take", lambda d, x: (x, d.index([d.size(), d.size()], x.numel, -x.numel)))
read("masked_scatter", lambda d, x: (x, d.mask(x.shape), d.like(x)))
read("select_scatter", lambda d, x: (x, d.tensor(x.shape[1:]), 0, d.below(x.shape[0]) - d.flag()))
read.where(ranks=(2,))("diagonal_scatter", lambda d, x: (x, d.tensor([min(x.shape)])))
read.where(kinds="i", domain=Domain(0, 4))("F.one_hot", lambda d, x: f"F.one_hot({x}.long(), {d.pick(5, 6)})")
table = read.where(kinds="f", ranks=(2,))
table("F.embedding", lambda d, x: (d.index([d.size(), d.size()], x.shape[0]), x), padding_idx=[0, -1])
table.where(exact=False, sharp=True, nonfinite=False)(
    "F.embedding_bag", lambda d, x: (d.index([d.size(), d.size()], x.shape[0]), x), mode=["sum", "max"]
)


@read.rule("Tensor.__getitem__:advanced")
def _advanced(d: Draft, x: Value) -> str:
    count, first = d.size(), d.below(x.rank)
    parts = [":"] * first
    for axis in range(first, min(x.rank, first + d.integer(1, 3))):
        shape = d.pick([count], [count], [2, 1], [1])
        skipped = axis > first and d.one_in(3)
        parts.append(":" if skipped else str(d.index(shape, x.shape[axis], -x.shape[axis])))
    return f"{x}[{', '.join(parts)}]"


@read.rule("gather take_along_dim")
def _gather(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    index = d.index(resized(x.shape, axis, d.size()), x.shape[axis])
    return (x, axis, index) if d.operator.name == "gather" else (x, index, axis)


@read.rule("scatter")
def _scatter(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    shape = resized(x.shape, axis, d.integer(1, x.shape[axis]))
    return x, axis, d.distinct_index(shape, axis, x.shape[axis]), d.tensor(shape) if d.flag() else d.scalar(x)


@adding.rule("scatter_add")
def _scatter_add(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    shape = resized(x.shape, axis, d.size())
    return x, axis, d.index(shape, x.shape[axis]), d.tensor(shape)


adding.where(sharp=True, nonfinite=False)(
    "scatter_reduce",
    lambda d, x: (*_scatter_add(d, x), d.pick("sum", "amax", "amin", "mean", "prod")),
    include_self=[False],
)


@adding.rule("index_add", alpha=[2])
def _index_add(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    index = positions(d, x, axis)
    return x, axis, index, d.tensor(resized(x.shape, axis, index.numel))


@read.rule("index_copy")
def _index_copy(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    count = d.integer(1, x.shape[axis])
    return x, axis, d.distinct_index([count], 0, x.shape[axis]), d.tensor(resized(x.shape, axis, count))


@adding.rule("index_put")
def _index_put(d: Draft, x: Value) -> tuple:
    accumulate, count = d.flag(), d.integer(1, x.shape[0])
    index = (
        d.index([count], x.shape[0], -x.shape[0]) if accumulate else d.distinct_index([count], 0, x.shape[0])
    )
    return x, (index,), d.tensor(d.narrower((count, *x.shape[1:]))), accumulate


@read.rule("slice_scatter")
def _slice_scatter(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    start, step = d.below(x.shape[axis]), d.integer(1, 3)
    count = len(range(start, x.shape[axis], step))
    return x, d.tensor(resized(x.shape, axis, count)), axis, start, None, step


# The sizes in between depend on the data. Those of the results do not.
sized = Family("masking", kinds="fi", ranks=range(1, 4))
sized("masked_select", lambda d, x: f"torch.masked_select({x}, {d.mask(x.shape)}).sum()")
sized("Tensor.__getitem__:masked", lambda d, x: f"({x}[{d.tensor(x.shape[:1], 'bool')}] + 1).sum(0)")
sized.where(kinds="ib")("nonzero", lambda d, x: f"torch.nonzero({x}).sum(0)")
sized.where(kinds="i")("unique", lambda d, x: f"torch.unique({x}).sum()")
Family("control", ranks=range(1, 5))(
    "Tensor.__bool__", lambda d, x: f"{x}.sin() if {d.among([2], [False, True], 'bool')}.all() else {x} * 2"
)
sized("arange:item", lambda d, x: f"{x} + torch.arange({d.index([1], 5)}.clamp(0, 4).item()).sum()")
sized.where(kinds="i")("Tensor.item", lambda d, x: f"{x} + {x}.max().item()")
