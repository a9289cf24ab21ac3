"""Views, copies, joins, padding and new tensors."""

from __future__ import annotations

from ..declare import Family
from ..draft import Code, Draft
from ..values import Value

move = Family("movement", kinds="fib", least=0, exact=True, nonfinite=True)
ranked = move.where(ranks=range(1, 6))
filled = ranked.where(least=1)
matrix = move.where(ranks=range(2, 6))


def two_axes(d: Draft, x: Value) -> list[int]:
    return d.shuffled(range(x.rank))[:2]


def new_shape(d: Draft, x: Value) -> tuple[int, ...]:
    """Another factoring of the static sizes, with -1 for one axis."""
    remaining, shape = 1, []
    for axis, size in enumerate(x.shape):
        remaining *= 1 if x.varies(axis) else size
    for _ in range(d.integer(0, 3)):
        shape.append(d.pick(*(size for size in range(1, 13) if remaining % size == 0)))
        remaining //= shape[-1]
    shape.insert(d.below(len(shape) + 1), -1)
    return tuple(shape)


def expanded(d: Draft, x: Value) -> tuple:
    sizes = [d.size() if size == 1 else d.extent(x, axis) for axis, size in enumerate(x.shape)]
    return x, (*[d.size()] * d.flag(), *sizes)


move("clone Tensor.contiguous Tensor.detach ravel atleast_2d atleast_3d")
move("reshape", lambda d, x: (x, new_shape(d, x)))
move("reshape:twice", lambda d, x: f"{x}.reshape({new_shape(d, x)}).reshape({new_shape(d, x)})")
move("Tensor.view", lambda d, x: f"{x}.contiguous().view({new_shape(d, x)})")
move("flatten", lambda d, x: (x, *sorted([d.below(x.rank), d.below(x.rank)])))
move("unsqueeze", lambda d, x: (x, d.axis(x, 1)))
move("squeeze", lambda d, x: (x, d.axes(x)) if d.flag() else (x,))
move("permute", lambda d, x: (x, d.shuffled(range(x.rank))))
move("permute:twice", lambda d, x: f"{x}" + "".join(f".permute({d.shuffled(range(x.rank))})" for _ in "12"))
move("transpose swapaxes movedim", lambda d, x: (x, d.axis(x), d.axis(x)))
move.where(ranks=range(3))("t")
matrix("Tensor.mT", lambda d, x: f"{x}.mT")
move("Tensor.expand broadcast_to", expanded)
move("broadcast_tensors", lambda d, x: (x, d.partner(x)))
move("Tensor.repeat tile", lambda d, x: (x, [d.pick(1, 1, 2, 3) for _ in range(x.rank + d.flag())]))
ranked("repeat_interleave", lambda d, x: (x, d.integer(1, 3), d.axis(x)))
ranked("flip", lambda d, x: (x, d.axes(x)))
matrix("fliplr flipud")
matrix("rot90", lambda d, x: (x, d.pick(1, 2, 3, -1), two_axes(d, x)))
ranked("roll", lambda d, x: (x, d.pick(1, -1, 2, 5, -8), *[d.axis(x)] * (not d.one_in(4))))
matrix("tril triu", diagonal=[1, -1, 2])
matrix("diagonal", lambda d, x: (x, d.pick(0, 1, -1), *two_axes(d, x)))
move.where(ranks=(1, 2))("diag", diagonal=[1, -1])
move.where(ranks=(1, 2, 3))("diag_embed", offset=[1, -1])
move.where(ranks=(0, 1, 2))("block_diag", lambda d, x: (x, d.tensor([d.size(), d.size()])))
move.where(ranks=(1,))("meshgrid", lambda d, x: (x, d.tensor([d.size()]), {"indexing": d.pick("ij", "xy")}))
move("stack", lambda d, x: ([x, *(d.like(x) for _ in range(d.integer(1, 2)))], d.axis(x, 1)))
move("hstack vstack dstack", lambda d, x: ([x, d.like(x)],))
filled("select", lambda d, x: (x, (axis := d.axis(x)), d.below(x.shape[axis]) - d.flag()))
filled("Tensor.unfold", lambda d, x: (x, (axis := d.axis(x)), d.integer(1, x.shape[axis]), d.integer(1, 3)))
several = ranked.where(least=2)
several("chunk tensor_split", lambda d, x: (x, d.integer(2, 3), d.axis(x)))
several("split", lambda d, x: (x, (x.shape[axis := d.axis(x)] + 1) // d.pick(2, 3), axis))
several("unbind", lambda d, x: (x, x.shape.index(min(x.shape))))
move("zeros_like ones_like")
move("full_like", lambda d, x: (x, d.scalar(x)))
move("Tensor.new_full", lambda d, x: (x, (d.size(), *d.extents(x)[:2]), d.scalar(x)))
made = Family("creation", kinds="fi", ranks=range(1, 6))
made("arange", lambda d, x: f"{x} + torch.arange({d.extent(x, -1)}) * {d.pick(1, 2, 0.5)}")
made("arange:stepped", lambda d, x: f"{x}[..., None] * torch.arange{d.pick((1, 4), (5, 0, -2), (0, 1, 0.3))}")
made("linspace", lambda d, x: f"{x} * torch.linspace({d.pick(0, -1.5)}, 2, {d.extent(x, -1)})")
made.where(ranks=range(2, 6))("eye", lambda d, x: f"{x} + torch.eye({d.extent(x, -2)}, {d.extent(x, -1)})")
made("tensor", lambda d, x: f"{x}[..., None] * torch.tensor({d.pick([1, 2], [0.0, -0.0], [0.5, 0.5, -3.0])})")
made("full", lambda d, x: f"{x} - torch.full({d.extents(x)}, {d.pick(2, 1.5)}).{d.pick('neg', 'sqrt')}()")


@filled.rule("unflatten")
def _unflatten(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    return x, axis, (d.pick(*(count for count in range(1, 7) if x.shape[axis] % count == 0)), -1)


@ranked.rule("narrow")
def _narrow(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    start = d.below(x.shape[axis])
    return x, axis, start, x.shape[axis] - start - d.below(x.shape[axis] - start)


@ranked.rule("cat")
def _cat(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    parts = [x]
    for _ in range(d.integer(1, 2)):
        shape = list(x.shape)
        shape[axis] = d.pick(shape[axis], 1, 2, 3, 0)
        parts.append(d.tensor(shape, d.dtype() if d.one_in(10) else x.dtype))
    return d.shuffled(parts), axis


@several.rule("split_with_sizes")
def _split_with_sizes(d: Draft, x: Value) -> tuple:
    axis = d.axis(x)
    first = d.integer(1, x.shape[axis] - 1)
    return x, [first, x.shape[axis] - first], axis


@filled.rule("as_strided")
def _as_strided(d: Draft, x: Value) -> tuple:
    rows, step = d.integer(1, min(x.numel, 3)), d.integer(0, 2)
    columns = min((x.numel - rows) // max(step, 1) + 1, 4)
    return Code(f"{x}.flatten().clone()"), (rows, columns), (1, step)


@ranked.rule("F.pad")
def _pad(d: Draft, x: Value) -> tuple:
    amounts = [d.pick(0, 1, 2, 3, -1) for _ in range(2 * d.integer(1, min(x.rank, 3)))]
    return x, amounts, d.options(value=[d.scalar(x)])


@move.where(kinds="f", ranks=(3, 4, 5), least=2).rule("F.pad:reflect F.pad:replicate F.pad:circular")
def _pad_from_edges(d: Draft, x: Value) -> tuple:
    amounts = [d.below(min(size, 4)) for size in x.shape[:1:-1] for _ in range(2)]
    return x, amounts, d.operator.key.partition(":")[2]


image = move.where(kinds="f", ranks=(4,), least=2)
image("nn.ReflectionPad2d nn.ReplicationPad2d nn.ZeroPad2d", lambda d, x: ([d.below(2) for _ in range(4)],))
image("F.pixel_shuffle", lambda d, x: f"F.pixel_shuffle(torch.cat([{x}, {d.like(x)}] * 2, 1), 2)")
image("F.pixel_unshuffle", lambda d, x: f"F.pixel_unshuffle({x}.repeat(1, 1, 2, 2), 2)")
image("F.channel_shuffle", lambda d, x: f"F.channel_shuffle(torch.cat([{x}, {d.like(x)}], 1), 2)")
filled.where(ranks=range(2, 6))("nn.Flatten")
