import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F

import exporter
from exporter import ir

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 6.0])


def test_threefry_gives_its_published_answer_for_zeros():
    graph = ir.build(lambda key: ir.random_bits(key, 0, 2), [ir.TensorType((2,), ir.DType.I32)])
    (words,) = ir.interpret(graph, [np.zeros(2, np.int32)])
    assert words.view(np.uint32).tolist() == [0x6B200159, 0x99BA4EFE]


def draws(x):
    return {
        "rand": torch.rand(COUNT),
        "uniform": torch.empty_like(x).uniform_(-1, 3),
        "randn": torch.randn_like(x),
        "normal": torch.normal(x + 2, 3.0),
        "exponential": x.clone().exponential_(2),
        "cauchy": x.clone().cauchy_(1, 2),
        "log_normal": x.clone().log_normal_(0.5, 0.25),
        "dropout": F.dropout(x + 1, 0.3),
        "bernoulli": torch.bernoulli(x + 0.2),
        "randint": torch.randint(-2, 3, (COUNT,)),
        "geometric": x.clone().geometric_(0.5),
        "multinomial": torch.multinomial(WEIGHTS, COUNT, replacement=True),
        "first_of_two": torch.multinomial(WEIGHTS.expand(COUNT, 4), 2)[:, 0],
        "randperm": torch.randperm(50),
    }


def test_distributions():
    torch.manual_seed(0)
    x = torch.zeros(COUNT)
    drawn = {
        name: it.numpy() for name, it in exporter.export(draws, (x,), target="onnx").compile()(x).items()
    }
    continuous = {
        "rand": stats.uniform(),
        "uniform": stats.uniform(-1, 4),
        "randn": stats.norm(),
        "normal": stats.norm(2, 3),
        "exponential": stats.expon(scale=0.5),
        "cauchy": stats.cauchy(1, 2),
        "log_normal": stats.lognorm(0.25, scale=np.exp(0.5)),
    }
    for name, law in continuous.items():
        assert stats.kstest(drawn[name], law.cdf).pvalue > 1e-3, name
    drawn["geometric"] = drawn["geometric"].clip(max=3)
    discrete = {
        "dropout": {0: 0.3, 1 / 0.7: 0.7},
        "bernoulli": {0: 0.8, 1: 0.2},
        "randint": dict.fromkeys(range(-2, 3), 0.2),
        "geometric": {1: 0.5, 2: 0.25, 3: 0.25},
        "multinomial": {0: 0.1, 2: 0.3, 3: 0.6},
        "first_of_two": {0: 0.1, 2: 0.3, 3: 0.6},
    }
    for name, shares in discrete.items():
        values, counts = np.unique(drawn[name], return_counts=True)
        assert values.tolist() == pytest.approx(list(shares)), name
        assert stats.chisquare(counts, np.array(list(shares.values())) * COUNT).pvalue > 1e-3, name
    assert sorted(drawn["randperm"]) == list(range(50)) != drawn["randperm"].tolist()
    assert abs(np.corrcoef(drawn["rand"], drawn["uniform"])[0, 1]) < 0.03
    assert abs(np.corrcoef(*drawn["rand"].reshape(2, -1))[0, 1]) < 0.04


def test_masks_agree_between_targets_and_passes_and_change_at_each_call():
    x = torch.ones(7, 9, requires_grad=True)
    runs = [
        exporter.export_gradients(torch.nn.Dropout(0.5), (x,), target=it).compile()
        for it in ("stablehlo", "onnx")
    ]
    seed = runs[0].state["rng.seed"]
    (first, gradients), (other, _) = (run(x) for run in runs)
    assert torch.equal(first, other) and torch.equal(first, gradients["input"])
    assert not torch.equal(first, runs[0](x)[0])
    runs[0].state["rng.seed"] = seed
    assert torch.equal(first, runs[0](x)[0])
    runs[0].state["rng.seed"] = 1234
    assert not torch.equal(first, runs[0](x)[0])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.dropout2d(x) + F.alpha_dropout(x, training=True) + F.rrelu(x, training=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
        lambda x: F.gumbel_softmax(x) * torch.randn(x.shape[0], 1, 1, 1),
    ],
)
def test_the_check_gives_eager_the_same_draws(model):
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    program = exporter.export_gradients(model, (x,), target="onnx", dynamic_shapes=({0: "batch"},))
    report = exporter.check(program, model, (x,), other_inputs=[(torch.randn(5, 3, 4, 4),)])
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: x + torch.rand(2, generator=torch.Generator()), "torch.Generator"),
        (lambda x: (torch.manual_seed(3), x + torch.rand(2))[1], "reseeds"),
        (torch.poisson, "aten.poisson"),
    ],
)
def test_draws_that_no_seed_can_follow_are_refused(model, words):
    before = torch.get_rng_state()
    with pytest.raises(exporter.UnsupportedError, match=words):
        exporter.export(model, (torch.ones(2),), target="onnx")
    assert torch.equal(before, torch.get_rng_state())
