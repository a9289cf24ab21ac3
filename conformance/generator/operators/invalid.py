"""Steps that raise for some inputs. Only the profile "invalid" draws them."""

from __future__ import annotations

from ..declare import OPERATORS, Family
from ..draft import Code, Draft
from ..parts import INVALID
from ..values import NONZERO, POSITIVE, PROBABILITY, Value

moving = Family(INVALID, kinds="fi", ranks=range(1, 5), exact=True)
computing = moving.where(exact=False)
floating = computing.where(kinds="f")
dividing = computing.where(kinds="i", ranks=range(5))


def divisor(d: Draft, x: Value) -> Value | Code:
    form, shape = d.pick("direct", "direct", "plus one", "product", "count"), d.narrower(x.shape)
    if form == "count":
        mask = d.spoil(d.among([3], [True, True, False], "bool"), False, everywhere=True)
        return d.let(f"{mask}.sum()")
    if form == "plus one" and x.dtype != "uint8":
        return d.let(f"{d.spoil(d.fixed(shape, POSITIVE, 'input'), -1)} + 1")
    source = d.spoil(d.fixed(shape, NONZERO, "input"), 0)
    return d.let(f"{source} * 2") if form == "product" else source


dividing("floor_divide:zero remainder:zero fmod:zero", lambda d, x: (x, divisor(d, x)))
dividing("div:zero", lambda d, x: (x, divisor(d, x), {"rounding_mode": d.pick("floor", "trunc")}))


@computing.rule("F.one_hot:label")
def _one_hot(d: Draft, x: Value) -> str:
    classes = d.size()
    return f"{x}[..., None] * F.one_hot({d.index([1], classes)}, {classes})[0]"


floating.where(ranks=(2,), sharp=True, half=False)(
    "F.multi_margin_loss:label", lambda d, x: (x, d.index(x.shape[:1], x.shape[1]))
)
floating.where(domain=PROBABILITY)(
    "F.binary_cross_entropy:range",
    lambda d, x: (d.spoil(d.fixed(x.shape, PROBABILITY, "input"), 1.5, -0.5), x),
)


def counts(d: Draft, size: int) -> Value:
    return d.spoil(d.among([size], [1, 2, 0, 3], "int64"), -1)


def bounded(d: Draft, expression: str) -> Code:
    """Most targets need a limit on a length that depends on data."""
    result = d.let(expression)
    d.lines.append(f"torch._check({result}.shape[0] <= 100)")
    return result


@computing.rule("bincount:negative")
def _bincount(d: Draft, x: Value) -> str:
    return f"{x} + {bounded(d, f'torch.bincount({counts(d, d.size())})')}.sum()"


@computing.rule("repeat_interleave:negative")
def _repeat(d: Draft, x: Value) -> str:
    return f"{bounded(d, f'{x}.repeat_interleave({counts(d, x.shape[0])}, 0)')}.sum(0)"


moving("select:item", lambda d, x: f"{x}.select(0, {d.index([1], x.shape[0])}.item())")
moving("narrow:start", lambda d, x: f"{x}.narrow(0, {d.index([1], x.shape[0])}[0], 1)")


@computing.rule("narrow:length")
def _narrow(d: Draft, x: Value) -> str:
    length = d.spoil(d.among([], [1], "int64"), x.shape[0] + 1, -1)
    return f"{x}.narrow(0, 0, {length}.item()).sum(0)"


@computing.rule("_assert_async")
def _assert(d: Draft, x: Value) -> str:
    d.lines.append(f'torch._assert_async(({counts(d, d.size())} >= 0).all(), "a count is negative")')
    return f"{x} * 2"


@floating.rule("F.embedding:positions")
def _positions(d: Draft, x: Value) -> str:
    """A table of positions, with an entry for each one of the longest valid call."""
    axis = next((axis for axis in range(x.rank) if x.varies(axis)), 0)
    spare = d.pick(0, 0, 2)
    table = d.fixed([max(run[0].shape[axis] for run in x.runs) + spare, 1])
    if x.varies(axis):
        d.overrun = spare + 1
    length = d.extent(x, axis)
    rows = d.pick("F.embedding(torch.arange({1}), {0})", "{0}[torch.arange({1})]", "{0}[:{1}]")
    return f"{x}.movedim({axis}, -1) + {rows.format(table, length)}[:, 0]"


@moving.where(sharp=True).rule("max:empty min:empty amax:empty argmax:empty")
def _extreme_of_selection(d: Draft, x: Value) -> str:
    mask = d.spoil(d.among(x.shape, [True, True, False], "bool"), False, everywhere=True)
    return f"{x}[{mask}].{d.operator.name}()"


@moving.rule("masked_scatter:short")
def _short_source(d: Draft, x: Value) -> tuple:
    mask = d.spoil(d.among(x.shape, [False, True], "bool"), True, everywhere=True)
    return x, mask, d.tensor([max(int(run[0].sum()) for run in mask.runs)])


# The operators of other families that take indices or labels, which this profile's draft can spoil.
_INDEXED = """
    index_select index_fill take nn.functional.embedding nn.functional.embedding_bag gather take_along_dim
    Tensor.__getitem__:advanced scatter scatter_add scatter_reduce index_add index_copy index_put
    nn.functional.cross_entropy nn.functional.nll_loss
"""
FALLIBLE = {*_INDEXED.split(), *(key for key, each in OPERATORS.items() if each.traits.family == INVALID)}
