"""Faults that are small beside the tensor that holds them, in each way to compute in each float type."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import exporter
from tests.exporter.checking.tampering import Tampered, changes, freezes, skips_step, zeroes

# The export's options, and the model's dtype.
ARITHMETICS = {
    "float32": ({}, torch.float32),
    "precision f16": ({"precision": "f16"}, torch.float32),
    "precision bf16": ({"precision": "bf16"}, torch.float32),
    "autocast float16": ({"autocast": torch.float16}, torch.float32),
    "autocast bfloat16": ({"autocast": torch.bfloat16}, torch.float32),
    "float16 model": ({}, torch.float16),
    "bfloat16 model": ({}, torch.bfloat16),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def training_check(make_optimizer, arithmetic="float32", steps=2):
    options, dtype = ARITHMETICS[arithmetic]
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)).to(dtype)
    x, y, optimizer = (
        torch.randn(16, 32).to(dtype),
        torch.randint(10, (16,)),
        make_optimizer(model.parameters()),
    )
    program = exporter.export_train_step(model, F.cross_entropy, optimizer, (x,), y, target="onnx", **options)
    training = {"loss_fn": F.cross_entropy, "optimizer": optimizer, "labels": y, "steps": steps}
    return lambda runtime=None: exporter.check(program, model, (x,), runtime=runtime, **training)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_frozen_weight_and_a_skipped_step(arithmetic):
    check = training_check(lambda parameters: optim.SGD(parameters, 1e-3), arithmetic)
    assert (report := check()).passed, report
    (row,) = check(freezes("0.weight")).failures
    assert (row.name, row.role, row.verdict) == ("0.weight", "update", "wrong")
    report = check(skips_step(1))
    assert report.verdict == "wrong"
    assert {row.call for row in report.failures} == {1}


@pytest.mark.parametrize(
    ("arithmetic", "rate", "eps"),
    [("precision bf16", 1e-5, 1e-8), ("autocast bfloat16", 1e-5, 1e-8), ("float16 model", 1e-4, 1e-3)],
)
def test_a_frozen_weight_under_adam(arithmetic, rate, eps):
    check = training_check(lambda parameters: optim.AdamW(parameters, rate, eps=eps), arithmetic, steps=1)
    assert (report := check()).passed, report
    assert check(freezes("0.weight")).verdict == "wrong"


def test_an_update_below_the_limit_of_its_weight():
    check = training_check(lambda parameters: optim.SGD(parameters, 2e-6), steps=1)
    assert check().passed
    assert "the change is missing" in str(check(freezes("0.weight")))


def test_part_of_an_update():
    def halves(call, arguments, results):
        results["0.weight.updated"] = (results["0.weight.updated"] + arguments["0.weight"]) / 2

    check = training_check(lambda parameters: optim.SGD(parameters, 1e-3), "precision bf16", steps=1)
    assert check(Tampered(halves)).verdict == "wrong"
    (row,) = check(freezes("0.weight", (..., 3))).failures
    assert row.verdict == "wrong" and "[:, 3]" in row.detail


class Head(nn.Module):
    """Four coordinates in pixels, and a score."""

    def __init__(self, pixels=640):
        super().__init__()
        self.linear, self.pixels = nn.Linear(8, 5), pixels

    def forward(self, x):
        raw = self.linear(x).sigmoid()
        return torch.cat([raw[..., :4] * self.pixels, raw[..., 4:]], -1)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_zeroed_column(arithmetic):
    options, dtype = ARITHMETICS[arithmetic]
    head, x = Head().to(dtype), torch.randn(50, 8).to(dtype)

    def model(x):
        with torch.autocast("cpu", options.get("autocast"), enabled="autocast" in options):
            return head(x)

    program = exporter.export(model, (x,), target="onnx", precision=options.get("precision"))
    assert (report := exporter.check(program, model, (x,))).passed, report
    assert exporter.check(program, model, (x,), runtime=zeroes("output", (..., 4))).verdict == "wrong"


@pytest.mark.parametrize(
    ("model", "shape", "precision", "runtime"),
    [
        (Head(1e9), (50, 8), None, zeroes("output", (..., 4))),
        (Head(), (8,), "f16", zeroes("output", 4)),
        (Head(), (2, 25, 8), "bf16", zeroes("output", (0, ..., 4))),
        (Head(), (50, 8), "f16", changes("output", (..., 4), lambda scores: scores[::-1])),
        (nn.Sequential(Head(), nn.Unflatten(1, (5, 1))), (50, 8), "bf16", zeroes("output", (slice(None), 4))),
    ],
    ids=["float32", "one box", "one image", "shuffled", "channel"],
)
def test_other_small_slices(model, shape, precision, runtime):
    x = torch.randn(shape)
    program = exporter.export(model, (x,), target="onnx", precision=precision)
    assert exporter.check(program, model, (x,)).passed
    assert exporter.check(program, model, (x,), runtime=runtime).verdict == "wrong"


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (lambda x: torch.cat([x, (x[:, :1] + 100) - 100 - x[:, :1]], 1), None),
        (lambda x: (x - torch.tensor([0, 0, 0, 25])).softmax(1), "f16"),
        (lambda x: torch.fft.fft(x[:, :1].expand(-1, 6)), None),
    ],
    ids=["cancels", "underflows", "leaks"],
)
def test_a_slice_that_is_honestly_lost_passes(model, precision):
    x = torch.randn(20, 4)
    report = exporter.check(exporter.export(model, (x,), target="onnx", precision=precision), model, (x,))
    assert report.passed, report
