"""Optimizers that branch, gradient accumulation, and checkpoints of only what changes."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import exporter
from exporter.errors import ArtifactError

BATCHES = [(torch.randn(5, 4, generator=torch.Generator().manual_seed(n)), torch.eye(5, 2)) for n in range(7)]


def network(**norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, **norm), nn.Tanh(), nn.Linear(3, 2))


def export(model, optimizer, **options):
    x, labels = BATCHES[0]
    return exporter.export_train_step(model, F.mse_loss, optimizer, (x,), labels, target="onnx", **options)


def check(program, model, optimizer):
    x, labels = BATCHES[0]
    call = {"loss_fn": F.mse_loss, "optimizer": optimizer, "labels": labels, "other_inputs": BATCHES[1:]}
    return exporter.check(program, model, (x,), **call)


@pytest.mark.parametrize("kind", [optim.RAdam, optim.ASGD, optim.Rprop, optim.Adafactor])
def test_an_optimizer_that_reads_its_state(kind):
    model = network(momentum=None)
    optimizer = kind(model.parameters(), **{"t0": 2} if kind is optim.ASGD else {})
    report = check(export(model, optimizer), model, optimizer)
    assert report.passed, report


@pytest.mark.parametrize("make", [optim.AdamW, lambda params: optim.SGD(params, 0.1, 0.9, dampening=0.5)])
def test_accumulation_equals_the_usual_loop(make):
    model = network()
    optimizer = make(model.parameters())
    program = export(model, optimizer, accumulate=3, clip_grad_norm=0.3)
    assert (report := check(program, model, optimizer)).passed, report
    step, exported = program.compile(), copy.deepcopy(model)
    for number, (x, labels) in enumerate(BATCHES, 1):
        loss = F.mse_loss(model(x), labels)
        torch.testing.assert_close(step(x, labels), loss.detach())
        (loss / 3).backward()
        if number % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    step.write_back(exported, make(exported.parameters()))
    torch.testing.assert_close(exported.state_dict(), model.state_dict())
    torch.testing.assert_close(exported[0].weight.grad, model[0].weight.grad)


def test_a_file_of_changes_is_small_and_resumes(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4096).requires_grad_(False), nn.AdaptiveAvgPool1d(3), nn.Linear(3, 2))
    program = export(model, optim.Adam(model[2].parameters()))
    step, resumed, file = program.compile(), program.compile(), tmp_path / "new" / "changes.safetensors"
    step(*BATCHES[0])
    step.state["optimizer.lr.0"] = 0.5
    step.save_changes(file)
    step.save_changes(file)
    assert file.stat().st_size < model[0].weight.nbytes / 20
    resumed.load_changes(file)
    assert [resumed(*batch) for batch in BATCHES] == [step(*batch) for batch in BATCHES]
    resumed.state["0.bias"] = torch.zeros(4096)
    with pytest.raises(ArtifactError, match="other frozen weights"):
        resumed.load_changes(file)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ArtifactError, match="will not be overwritten"):
        step.save_changes(tmp_path / "notes")


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_the_backend_checkpoints_activations_with_dropout(mode):
    torch.compiler.reset()
    block, x = (
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh()),
        torch.randn(9, 4, requires_grad=True),
    )

    @torch.compile(backend="export_mlir", mode=mode)
    def forward(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    (y := forward(x)).sum().backward()
    assert 0 < y.count_nonzero() < y.numel()
    torch.testing.assert_close(x.grad, ((y != 0) * 2 * (1 - y * y)) @ block[0].weight)
