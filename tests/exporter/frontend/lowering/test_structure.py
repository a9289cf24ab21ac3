"""Sorting, scans, scatters and strided views."""

import math

import pytest
import torch
from torch.nn import functional as F

import exporter
from exporter.errors import UnsupportedError

NAN, INF = math.nan, math.inf
ROWS = torch.tensor([[2, NAN, 1, INF, 2, NAN], [3, 1, 3, -INF, 1, 0], [NAN] * 6, [0.0, -0.0, 0, 5, 5, 5]])
PLACES = torch.tensor([3, 0, 3, 1])
MASK = torch.tensor([[True, False, True], [False, False, True]])


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def through_views(x):
    y = x * 2
    y.t()[1:3].mul_(y[0, 0].item() * 0 + 3)
    y.diagonal(1).add_(1)
    y.unfold(1, 2, 2)[:, 0].neg_()
    return y


FORWARD = {
    "stable sort": (lambda x: [x.sort(stable=True, descending=it) for it in (False, True)], ROWS),
    "top-k": (lambda x: (x.topk(3).values, x.topk(3, largest=False).values, x.kthvalue(5).values), ROWS),
    "median": (lambda x: (x.median(1).values, x.nanmedian(1).values, x.median(), x.nanmedian()), ROWS),
    "median of nothing": (lambda x: x.median(), (0,)),
    "mode": (lambda x: x.mode(1), torch.tensor([[4, 2, 4, 2, 1], [7, 7, 7, 0, 9], [5, 4, 3, 2, 1]])),
    "quantile": (lambda x: (x.quantile(0.3, 1), x.nanquantile(0.5, 1, interpolation="lower")), ROWS),
    "search": (lambda x: [torch.searchsorted(x.sort().values, x, right=it) for it in (False, True)], ROWS),
    "running extremes": (lambda x: (x.cummax(1), x.cummin(1), x.logcumsumexp(1)), ROWS),
    "running product in range": (lambda x: x.cumprod(0), torch.tensor([1e-30, 1e30, 1e30, 0, 1e30, 1e30])),
    "deviation in range": (
        lambda x: x.std(1)[:, None] / x,
        torch.tensor([[1e30, -2e30, 1e29], [1e-30, 3e-30, 2e-30]]),
    ),
    "histc": (lambda x: (x.histc(4, 0, 4), x[3].histc(3), x[3, :2].histc(3)), ROWS),
    "histogram": (lambda x: torch.histogram(x, 5, range=(0, 5), density=True), ROWS),
    "bool order": (lambda x: (x.sort(stable=True), x.cummax(1), x.cumsum(1), x.int().cumprod(1)), MASK),
    "integer mean": (lambda x, i: x.scatter_reduce(0, i, x, "mean"), torch.tensor([-3, 4, -8, 2]), PLACES),
    "scatter NaN": (lambda x, i: [x.index_reduce(0, i, x, it) for it in ("amax", "amin")], ROWS, PLACES),
    "logsumexp": (lambda x: (x.logsumexp(1), x.nansum(1), x.nanmean(1), x.aminmax(dim=1)), ROWS),
}
GRADIENTS = {
    "top-k": (lambda x: (x.topk(2, 0), x.sort(), x.median(1), x.kthvalue(2)), (4, 5)),
    "running product with zeros": (
        lambda x: (x.cumprod(1), x.prod(1)),
        torch.tensor([[2.0, 0, 3, 0], [1, 2, 0, 4]]),
    ),
    "long running product": (
        lambda x: x.cumprod(1),
        torch.linspace(0.5, 1.5, 120).view(3, 40).index_fill(1, torch.tensor([7, 20]), 0),
    ),
    "scans": (lambda x: (x.cummax(0), x.logcumsumexp(1)), (4, 5)),
    **{
        f"scatter {how}": (
            lambda x, i, y, how=how: x.scatter_reduce(0, i, y, how, include_self=False),
            (5,),
            PLACES,
            (4,),
        )
        for how in ("sum", "prod", "mean", "amax")
    },
    "index_add": (lambda x, i, y: x.index_add(1, i, y, alpha=2), (2, 5), PLACES, (2, 4)),
    "index_fill": (lambda x, i, y: x.index_fill(1, i, y).index_fill(0, i[3:] - 2, 7), (2, 5), PLACES, ()),
    "put and take": (lambda x, i: x.put(i - 2, x.take(-i), accumulate=True), (2, 3), PLACES),
    "narrow at a tensor": (lambda x, start: x.narrow(1, start, 2), (2, 5), torch.tensor(-3)),
    "masked_scatter": (lambda x, m, y: x.masked_scatter(m, y), (2, 2, 3), MASK, (7,)),
    "mask and number": (lambda x, m: assigned(x, m, 2.0), (2, 3, 4), MASK),
    "mask and row": (lambda x, m, y: assigned(x, (slice(None), m), y), (5, 2, 3, 4), MASK, (5, 1, 4)),
    "overlapping view": (lambda x: x.t()[1:].as_strided((3, 3), (1, 2)), (3, 4)),
    "nested view": (lambda x: x.exp().as_strided((2, 2, 3), (1, 6, 0), 2), (3, 4)),
    "view of a transposed input": (lambda x: x.as_strided((5,), (2,)), torch.arange(12.0).view(3, 4).t()),
    "writes through views": (through_views, (4, 4)),
    "diagonals": (lambda x: (x.diagonal(-1, 2, 0), x.diag_embed(1, 0, 2), x[0].trace()), (3, 2, 4)),
    "unfold": (lambda x: (x.unfold(0, 3, 2), x.unfold(1, 2, 2)), (8, 5)),
    "edge padding that crops": (
        lambda x: [F.pad(x, (3, -2, -1, 2), it) for it in ("reflect", "replicate")],
        (2, 4, 5),
    ),
}
DYNAMIC = {
    "sort": lambda x: (x.sort(1), x.topk(2, 1), x.median(1), x.mode(1).values),
    "search": lambda x: torch.searchsorted(x.sort(1).values, x) + x,
    "scans": lambda x: (x.cummax(1), x.logcumsumexp(1), x.cumsum(1)),
    "running product": lambda x: (x.cumprod(1), x.prod(1)),
    "diagonal": lambda x: (x.diagonal(1), x.diag_embed()),
    "unfold": lambda x: x.unfold(1, 3, 2),
    "write through a view": lambda x: assigned(x, (slice(None), slice(1, 3)), x[:, :2].sin()),
    "edge padding": lambda x: [F.pad(x, (2, 1), it) for it in ("reflect", "replicate", "circular")],
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "roll and flip": lambda x: (x.roll(2, 1), x.flip(0), x.roll(1)),
    "norms": lambda x: (x.norm(dim=1), F.normalize(x), x.logsumexp(0), x.var(1), x.renorm(2, 0, 1.0)),
    "distances": lambda x: (torch.cdist(x, x + 1, 1.5), F.pdist(x)),
    "grids": lambda x: x + torch.eye(x.shape[0], x.shape[1]),
}


@pytest.mark.parametrize("name", FORWARD)
def test_forward(matches_eager, name):
    matches_eager(*FORWARD[name], gradients=False, targets=("onnx", "stablehlo"))


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(matches_eager, name):
    matches_eager(*GRADIENTS[name])


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes(matches_eager, name):
    matches_eager(DYNAMIC[name], (3, 6), others=[[(4, 9)], [(5, 5)]])


@pytest.mark.parametrize("x", [torch.zeros(8)[:4], torch.zeros(8)[::2]], ids=["past the end", "in a gap"])
def test_storage_outside_the_input_is_refused(x):
    with pytest.raises(UnsupportedError, match="reads storage outside"):
        exporter.export(lambda x: x.as_strided((5,), (1,)), (x,), target="onnx")
