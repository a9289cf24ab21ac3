"""Interpolation, sampling, pooling, losses and recurrent layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import exporter
from exporter.errors import UnsupportedError

MODES = {
    "nearest": {"mode": "nearest"},
    "nearest-exact": {"mode": "nearest-exact"},
    "bilinear": {"mode": "bilinear"},
    "aligned": {"mode": "bilinear", "align_corners": True},
    "bicubic": {"mode": "bicubic"},
    "antialiased bilinear": {"mode": "bilinear", "antialias": True},
    "antialiased bicubic": {"mode": "bicubic", "antialias": True, "align_corners": True},
    "lanczos": {"mode": "lanczos", "antialias": True},
}


@pytest.mark.parametrize("name", MODES)
def test_interpolation(matches_eager, name):
    def model(x):
        targets = [
            {"size": (3, 17)},
            {"size": (1, 7)},
            *({"scale_factor": it} for it in (2, 0.6, (1.1, 2.1))),
        ]
        return [F.interpolate(x, **target, **MODES[name]) for target in targets]

    matches_eager(model, (2, 2, 9, 7))


@pytest.mark.parametrize("name", ["nearest", "aligned", "antialiased bilinear"])
def test_interpolation_of_dynamic_sizes(matches_eager, name):
    def model(x):
        return [F.interpolate(x, **it, **MODES[name]) for it in ({"size": (4, 9)}, {"scale_factor": 2})]

    matches_eager(model, (2, 2, 6, 7), others=[[(3, 2, 13, 5)], [(2, 2, 4, 9)]])


def test_integer_interpolation_is_refused():
    with pytest.raises(UnsupportedError, match="convert to float"):
        image = torch.zeros(1, 1, 4, 4, dtype=torch.uint8)
        exporter.export(lambda x: F.interpolate(x, (3, 3), mode="bilinear"), (image,), target="onnx")


def test_tracing_leaves_pytorch_kernels_as_they_were():
    before = dict(torch.ops.aten.upsample_nearest2d.vec.py_kernels)
    exporter.export(lambda x: F.interpolate(x, (3, 3)), (torch.zeros(1, 1, 4, 4),), target="onnx")
    assert torch.ops.aten.upsample_nearest2d.vec.py_kernels == before


@pytest.mark.parametrize(
    ("mode", "padding"),
    [("bilinear", "reflection"), ("bilinear", "border"), ("nearest", "zeros"), ("bicubic", "zeros")],
)
def test_grid_sample(matches_eager, mode, padding):
    def model(x, grid):
        return [F.grid_sample(x, grid * 2, mode, padding, aligned) for aligned in (False, True)]

    matches_eager(model, (2, 2, 4, 5), (2, 3, 4, 2))


SAMPLES = torch.linspace(0.05, 0.95, 12).view(2, 2, 3)
LABELS = torch.tensor([[1, 1, 2], [3, 2, 0]])
TOKENS, OFFSETS = torch.tensor([1, 4, 4, 0, 2, 1]), torch.tensor([0, 2, 2, 5])


def ctc(x, labels, steps, lengths):
    return F.ctc_loss(x.log_softmax(2), labels, steps, lengths, reduction="none", zero_infinity=True)


def fractional(x, samples):
    pool = F.fractional_max_pool2d if x.dim() == 4 else F.fractional_max_pool3d
    return pool(x, 2, 3, return_indices=True, _random_samples=samples.detach())


torch.manual_seed(0)
LAYERS = {
    "volume sampling": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        (1, 2, 3, 4, 5),
        (1, 2, 2, 3, 3),
    ),
    "adaptive average": (lambda x: [F.adaptive_avg_pool2d(x, it) for it in (3, (4, 9), (2, 7))], (2, 8, 7)),
    "adaptive maximum": (
        lambda x: [F.adaptive_max_pool2d(x.round(), it, True) for it in (3, (4, 7))],
        (2, 8, 7),
    ),
    "fractional 2D": (fractional, (2, 2, 9, 7), SAMPLES[..., :2]),
    "fractional 3D": (fractional, (2, 2, 6, 9, 7), SAMPLES),
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (2, 2, 4, 6)),
    "fold": (lambda x: F.fold(F.unfold(x, 2, 2, 1), (4, 5), 2, 2, 1), (2, 2, 4, 5)),
    "ctc": (lambda x, labels: ctc(x, labels, (6, 4), (3, 2)), (6, 2, 4), LABELS),
    "ctc of a long sequence": (lambda x, labels: ctc(x * 3, labels, (300, 280), (3, 2)), (300, 2, 4), LABELS),
    "ctc of impossible and empty targets": (
        ctc,
        (6, 2, 4),
        LABELS,
        torch.tensor([3, 5]),
        torch.tensor([3, 0]),
    ),
    "ctc of joined targets": (
        ctc,
        (6, 2, 4),
        LABELS.flatten()[:5],
        torch.tensor([6, 5]),
        torch.tensor([3, 2]),
    ),
    **{
        f"{mode} of bags": (
            lambda w, i, o, mode=mode: F.embedding_bag(i, w, o, mode=mode, padding_idx=1),
            (5, 3),
            TOKENS,
            OFFSETS,
        )
        for mode in ("sum", "mean", "max")
    },
    "on the margin": (
        lambda x, labels: (F.multi_margin_loss(x, labels[:, 0]), F.multilabel_margin_loss(x, labels)),
        torch.tensor([[1.0, 0, 2], [0, 1, 1]]),
        torch.tensor([[0, -1, 2], [2, 1, -1]]),
    ),
    "gaussian likelihood": (
        lambda x, y, var: F.gaussian_nll_loss(x, y, var.abs(), eps=0.5),
        (4, 3),
        (4, 3),
        (4,),
    ),
    "covariance": (lambda x, w: (x.cov(aweights=w.abs()), x.corrcoef().triu(1)), (3, 5), (5,)),
    "grouped product": (
        lambda a, b, ends: F.grouped_mm(a, b, offs=ends),
        (8, 4),
        (2, 4, 4),
        torch.tensor([4, 8]).int(),
    ),
    "nearest in channels-last memory": (
        lambda x: F.interpolate(x.contiguous(memory_format=torch.channels_last), scale_factor=(1.2, 40.1)),
        (1, 4, 4, 4),
    ),
    "confident soft margin": (
        lambda x: F.soft_margin_loss(x, x.sign().detach()),
        torch.tensor([20.0, -25, 30]),
    ),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=2), (2, 2, 5)),
    "bilinear": (nn.Bilinear(3, 4, 2), (5, 3), (5, 4)),
    "lstm": (nn.LSTM(2, 4, 2, bidirectional=True, proj_size=3), (3, 2, 2)),
    "long rnn": (nn.RNN(2, 3, 2, bidirectional=True), (40, 2, 2)),
    "long relu rnn": (nn.RNN(2, 3, nonlinearity="relu", bias=False), (40, 2)),
    "long gru from a state": (nn.GRU(2, 3), (40, 2, 2), (1, 2, 3)),
    "rnn": (nn.RNN(2, 3, nonlinearity="relu", bias=False), (3, 2)),
}
DYNAMIC = {
    "adaptive pooling": (
        lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 2)),
        (2, 2, 7, 8),
        (3, 2, 5, 12),
    ),
    "grid_sample": (
        lambda x: F.grid_sample(x, x.movedim(1, 3), align_corners=True),
        (2, 2, 3, 4),
        (3, 2, 5, 6),
    ),
    "fold": (lambda x: F.fold(F.unfold(x, 2), x.shape[2:], 2), (2, 2, 4, 5), (3, 2, 6, 7)),
    "cross entropy": (lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.1), (3, 4, 5), (2, 4, 7)),
    "lstm": (nn.LSTM(2, 3, batch_first=True, bidirectional=True), (3, 4, 2), (2, 7, 2)),
    "gru": (nn.GRU(2, 3), (4, 3, 2), (7, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(matches_eager, name):
    matches_eager(*LAYERS[name])


@pytest.mark.parametrize("name", DYNAMIC)
def test_layer_of_dynamic_sizes(matches_eager, name):
    model, first, second = DYNAMIC[name]
    matches_eager(model, first, others=[[second]])
