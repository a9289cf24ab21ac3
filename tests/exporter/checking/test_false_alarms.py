"""Right exports that differ from eager, and wrong ones that differ in the same places."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.exporter.checking.tampering import changes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, x, runtime=None, export=exporter.export, target="onnx", **options):
    return exporter.check(export(model, (x,), target=target, **options), model, (x,), runtime=runtime)


def symmetric(x):
    return x[..., :4, :4] + x[..., :4, :4].mT


def with_repeated_values(x):
    basis = torch.linalg.qr(x[:4, :4]).Q
    return basis * torch.tensor([1.0, 1, 2, 3]) @ basis.T


# The model, and how its input is made from 6 by 200 random numbers.
OPEN = {
    "sort": (lambda x: x.sort(descending=True), torch.round),
    "sort, used later": (lambda x: (x.round().argsort() * x).sum(1), torch.clone),
    "topk": (lambda x: x.relu().topk(150), torch.clone),
    "topk, unsorted": (lambda x: x.topk(20, sorted=False), torch.clone),
    "kthvalue": (lambda x: x.kthvalue(70), torch.round),
    "median": (lambda x: x.median(1), torch.round),
    "nanmedian": (lambda x: x.nanmedian(1, keepdim=True), lambda x: x.round().log()),
    "mode": (lambda x: x.mode(), torch.round),
    "eigh": (torch.linalg.eigh, lambda x: symmetric(x.view(10, 6, 20))),
    "eigh, upper": (lambda x: torch.linalg.eigh(x, "U"), lambda x: x[:, :6]),
    "eigh, repeated values": (torch.linalg.eigh, with_repeated_values),
    "svd, tall": (torch.linalg.svd, lambda x: x[:, :3]),
    "svd, wide": (lambda x: torch.linalg.svd(x, full_matrices=False), lambda x: x[:, :9]),
    "svd, low rank": (torch.linalg.svd, lambda x: x[:, :2] @ x[:2, :5]),
}


@pytest.mark.parametrize("name", OPEN)
def test_a_choice_that_pytorch_leaves_open_is_named(name):
    model, prepare = OPEN[name]
    report = check(lambda x: tuple(model(x)), prepare(torch.randn(6, 200)).contiguous())
    # Which ties eager names depends on the processor, so it may happen to name the same ones.
    assert report.verdict != "wrong", report
    assert report.passed or any("leaves open" in note and name.split(",")[0] in note for note in report.notes)


def test_the_gradient_follows_the_choice():
    x = torch.randn(4, 30).relu().requires_grad_()
    report = check(lambda x: x.topk(25).values, x, export=exporter.export_gradients)
    assert [row.verdict for row in report.rows] == ["pass", "inconclusive"]


def swap_first_and_last(values):
    values[..., [0, -1]] = values[..., [-1, 0]]
    return values


@pytest.mark.parametrize(
    ("model", "spoil"),
    [
        (lambda x: x.round().argsort(), swap_first_and_last),
        (lambda x: x.round().argsort(), lambda indices: np.maximum(indices, 1)),
        (lambda x: x.relu().topk(150).indices, swap_first_and_last),
        (lambda x: torch.linalg.eigh(symmetric(x)).eigenvectors, swap_first_and_last),
        (lambda x: torch.linalg.eigh(symmetric(x)).eigenvectors, np.abs),
        (lambda x: torch.linalg.svd(x[:, :6]).U, lambda vectors: vectors * np.float32(1.01)),
    ],
)
def test_a_fault_beside_an_open_choice_is_wrong(model, spoil):
    assert check(model, torch.randn(6, 200), changes("output", ..., spoil)).verdict == "wrong"


def test_singular_vectors_must_change_sign_together():
    runtime = changes("output.0", (..., 0), np.negative)
    assert check(lambda x: tuple(torch.linalg.svd(x)), torch.randn(4, 4), runtime).verdict == "wrong"


def test_a_stable_sort_leaves_nothing_open():
    def model(x):
        return x.argsort(stable=True)

    x = torch.zeros(2, 40)
    assert check(model, x).passed
    assert check(model, x, changes("output", ..., swap_first_and_last)).verdict == "wrong"


@pytest.mark.parametrize("width", [3, 16, 64])
def test_the_distance_of_a_point_from_itself(width):
    def model(x):
        return torch.cdist(x, x)

    x = torch.randn(40, width)
    assert (report := check(model, x, target="stablehlo")).passed, report
    assert check(model, x, changes("output", (3, 5), lambda distance: distance + 1e-3)).verdict == "wrong"


@pytest.mark.parametrize("offset", [300, 1000])
def test_a_variance_that_rounds_to_zero_is_inconclusive(offset):
    first, last = nn.Linear(32, 32), nn.Linear(32, 10)
    first.register_forward_hook(lambda module, args, result: result + offset)
    model = nn.Sequential(first, nn.LayerNorm(32), last)
    report = check(model, torch.randn(8, 32), export=exporter.export_gradients, precision="bf16")
    assert report.verdict == "inconclusive", report


def test_a_tie_that_only_rounding_makes_is_inconclusive():
    x = 1 + torch.arange(8) / 4096
    assert check(lambda x: x.argmax(), x, precision="bf16").verdict == "inconclusive"


class Clashing(nn.Module):
    """Its weights have the names of its input and its results."""

    def __init__(self):
        super().__init__()
        self.x, self.x_, self.loss = (nn.Parameter(torch.randn(3)) for _ in range(3))
        self.grad = nn.ParameterDict({"x": torch.randn(3)})
        self.register_buffer("output", torch.ones(3))
        self.register_buffer("output_", torch.ones(3))

    def forward(self, x):
        self.output.add_(1)
        return x * self.x + self.x_ * self.output - self.loss * self.output_ + self.grad["x"].square()


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_weights_with_the_names_of_inputs_and_results(export):
    report = check(Clashing(), torch.randn(2, 3, requires_grad=True), export=export)
    assert report.passed, report


def test_an_input_named_output():
    x = torch.randn(3, requires_grad=True)
    assert check(lambda output: output * 2, x, export=exporter.export_gradients).passed
    assert check(lambda output: output * 2, x, changes("output_", 0, np.negative)).verdict == "wrong"


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_such_names_in_a_training_step(precision):
    model, x, y = Clashing(), torch.randn(2, 3), torch.tensor([0, 2])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    program = exporter.export_train_step(
        model, F.cross_entropy, optimizer, (x,), y, target="onnx", gradients=True, precision=precision
    )
    report = exporter.check(
        program, model, (x,), loss_fn=F.cross_entropy, optimizer=optimizer, labels=y, steps=3
    )
    assert report.passed, report
