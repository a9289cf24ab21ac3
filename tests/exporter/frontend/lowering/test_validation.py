"""Where eager raises on values, a call raises too, and nowhere else."""

import math

import pytest
import torch
from torch import linalg
from torch.nn import functional

import exporter

T = torch.tensor
NAN, INF = math.nan, math.inf
V, M = torch.arange(3.0), torch.arange(6.0).view(2, 3)
EYE, SINGULAR = torch.eye(3), torch.ones(3, 3)
SCORES = torch.arange(12.0).view(4, 1, 3).sin().log_softmax(2)


def asserted(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x * 2


def checked(test):
    def model(x):
        torch._check(test(x))
        return x * 2

    return model


def unused(function):
    return lambda x: (function(x), x + 1)[1]


def in_branch(function):
    return lambda x: torch.cond(x.sum() < 50, lambda x: function(x).sum(), lambda x: x.sum().float(), (x,))


def index_case(function, lowest=0):
    """The index is computed, so that the graph has to check it."""
    return lambda i: function(i + 1), [[lowest - 1], [1]], [[lowest - 2], [2]]


# The model, the arguments that eager accepts, and those that it raises on.
CASES = {
    "index": index_case(lambda i: M[:, i], -3),
    "index of two axes": (lambda i: M[i[0], i[1]], [[[1], [-3]]], [[[0], [3]], [[2], [-3]]]),
    "index_put": index_case(lambda i: V.index_put((i,), T(7.0)), -3),
    "gather": index_case(lambda i: V.gather(0, i)),
    "scatter": index_case(lambda i: V.scatter(0, i, 7.0)),
    "scatter_reduce": index_case(lambda i: V.scatter_reduce(0, i, V, "mean")),
    "index_select": index_case(lambda i: V.index_select(0, i)),
    "index_select of nothing": index_case(lambda i: torch.zeros(3, 0).index_select(0, i)),
    "index_add": index_case(lambda i: V.index_add(0, i, V[2:])),
    "index_copy": index_case(lambda i: V.index_copy(0, i, V[2:])),
    "index_fill": index_case(lambda i: V.index_fill(0, i, 7), -3),
    "take": index_case(V.take, -3),
    "put": index_case(lambda i: V.put(i, V[2:]), -3),
    "select": index_case(lambda i: V[i[0]], -3),
    "one_hot": index_case(lambda i: functional.one_hot(i, 3)),
    "one_hot of any width": (functional.one_hot, [[0, 2]], [[-1, 2]]),
    "embedding_bag": index_case(lambda i: functional.embedding_bag(i, M.T, T([0]))),
    "offsets": (
        lambda at: functional.embedding_bag(T([0, 1]), M, at, mode="sum"),
        [[0, 1, 2]],
        [[1, 1, 2], [0, 1, 3]],
    ),
    "nll_loss": (lambda y: functional.nll_loss(M, y * 1 - 1), [[1, 3], [-99, 1]], [[1, 4], [0, 1]]),
    "multi_margin_loss": index_case(lambda y: functional.multi_margin_loss(M[:1], y)),
    "multilabel": (lambda y: functional.multilabel_margin_loss(V, y), [[2, -1, 0]], [[0, -2, 1], [0, -1, 3]]),
    "bce input": (lambda x: functional.binary_cross_entropy(x, T([0.5])), [[1.0]], [[1.5], [NAN]]),
    "bce target": (lambda y: functional.binary_cross_entropy(T([0.5]), y), [[0.0]], [[-0.5]]),
    "gaussian": (lambda var: functional.gaussian_nll_loss(V, V * 2, var), [[0, 1, NAN]], [[1, -1.0, 1]]),
    "ctc": (
        lambda n: functional.ctc_loss(SCORES, T([[1, 2]]), n[:1], n[1:]),
        [[4, 2], [3, 0]],
        [[5, 2], [4, 3], [4, -1]],
    ),
    "bincount": (lambda x: (x - 1).bincount(), [[1, 3]], [[0, 3]]),
    "masked_scatter": (lambda x: x.masked_scatter(x > 0, V[:2]), [[1.0, 0, 1]], [[1.0, 1, 1]]),
    "max_unpool": index_case(lambda i: functional.max_unpool1d(V[None, 2:], i[None], 3)),
    "repeat_interleave": (lambda n: V[:2].repeat_interleave(n), [[0, 2]], [[3, -1]]),
    "output_size": (lambda n: V[:2].repeat_interleave(n, output_size=3), [[1, 2]], [[2, 2], [1, 1]]),
    "multinomial": (lambda p: torch.multinomial(p, 1), [[0, 1.0]], [[0, 0.0], [2, -1.0], [1, NAN]]),
    "bernoulli": (torch.bernoulli, [[0, 1.0]], [[0, 1.5], [0, NAN]]),
    "normal": (lambda std: torch.normal(V[:1], std), [[0.0]], [[-1.0]]),
    "histc": (lambda x: x.histc(2), [[1, 2.0]], [[1, INF], [1, NAN]]),
    "floor_divide": (lambda n: T([7, -(2**63)]) // n, [[2, -1]], [[0, 1]]),
    "trunc": (lambda n: torch.div(7, n, rounding_mode="trunc"), [[-1]], [[0]]),
    "remainder": (lambda n: 7 % n, [[-2]], [[0]]),
    "fmod": (lambda n: T([7]).fmod(n), [[-2]], [[0]]),
    "nothing over zero": (lambda x: x[x > 0] // x[0], [[2, 4], [0, 0]], [[0, 4]]),
    "python division": (lambda n: V + 7 // n.item(), [2], [0]),
    "power": (lambda n: T([2]) ** n.item(), [3], [-1]),
    "max": (lambda x: x[x > 0].max(), [[1, 0]], [[0, 0]]),
    "argmin": (lambda x: x[x > 0].argmin(), [[2.0, 1]], [[0.0, 0]]),
    "min along": (lambda x: x[x > 0].min(0).values, [[2.0, 1]], [[0.0, 0]]),
    "median of nothing": (lambda x: x[x > 0].median(), [[2.0, 1], [0.0, 0]], []),
    "narrow": (lambda at: V.narrow(0, at, 2), [1, -3], [2, -1, -4]),
    "sorter": index_case(lambda i: torch.searchsorted(V, V, sorter=torch.cat([i, T([1, 2])]))),
    "quantile": (V.quantile, [0.25], [-0.01, 1.5]),
    "cov": (lambda w: torch.cov(M, aweights=w), [[1, 0, 2.0]], [[1, -1, 2.0], [0, 0, 0.0]]),
    "segments": (lambda n: torch.segment_reduce(V, "sum", lengths=n), [[1, 2]], [[1, 1], [4, -1]]),
    "fill": (lambda n: T([1], dtype=torch.int8).masked_fill(T([True]), n), [-128], [128]),
    "cholesky": (lambda a: linalg.cholesky_ex(a, check_errors=True).L, [EYE], [-EYE]),
    "svd": (linalg.svdvals, [EYE], [EYE * NAN]),
    "pivots": (lambda p: linalg.lu_solve(EYE, p.int(), EYE), [[2, 2, 3]], [[1, 2, 4], [0, 2, 3]]),
    "assert": (asserted, [[1.0]], [[-1.0]]),
    "check of a bool": (checked(lambda x: (x > 0).all().item()), [[1.0]], [[-1.0]]),
    "check of a float": (checked(lambda x: x.item() > 0.5), [[1.0]], [[0.25]]),
    "check of an integer": (checked(lambda x: x.item() <= 8), [[8]], [[9]]),
    "unused index": (unused(lambda i: V[i * 2]), [[1]], [[2]]),
    "unused quotient": (unused(lambda n: 7 // n), [[1]], [[0]]),
    "unused inverse": (unused(linalg.inv), [EYE], [SINGULAR]),
    "index in a branch": (in_branch(lambda i: V[i]), [[1], [99]], [[3]]),
    "assert in a branch": (in_branch(asserted), [[1.0, 1], [-1.0, 99]], [[-1.0, 1]]),
}


def compare(name, target):
    function, valid, invalid = CASES[name]
    run = exporter.export(lambda x: function(x), (torch.as_tensor(valid[0]),), target=target).compile()
    for x in map(torch.as_tensor, invalid):
        with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
            function(x)
        with pytest.raises(exporter.InvalidValue, match=r"test_validation\.py:\d+"):
            run(x)
    for x in map(torch.as_tensor, valid):
        torch.testing.assert_close(run(x), function(x), equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_a_call_raises_exactly_where_eager_does(name):
    compare(name, "onnx")


@pytest.mark.parametrize(
    "name", ["max", "argmin", "nothing over zero", "floor_divide", "index_put", "index in a branch"]
)
def test_the_same_holds_with_padded_sizes(name):
    compare(name, "stablehlo")
