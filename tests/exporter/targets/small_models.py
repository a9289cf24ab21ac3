"""A small CNN and a small transformer block, and the check of five steps of training each."""

import torch
from torch import nn

import exporter


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 3, stride=2), nn.Flatten(), nn.Linear(24, 3)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return model, optimizer, torch.randn(4, 2, 10, 10), torch.tensor([0, 2, 1, 2])


def transformer():
    # The keys' bias has a gradient of pure rounding noise, which Adam turns into a whole step.
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True, bias=False)
    model = nn.Sequential(nn.Embedding(7, 8), block, nn.Flatten(), nn.Linear(40, 3))
    return (
        model,
        torch.optim.AdamW(model.parameters(), 0.01),
        torch.randint(7, (4, 5)),
        torch.tensor([0, 2, 1, 2]),
    )


def check_training(make, target, runtime=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, optimizer, x, labels = make()
    loss_fn = nn.functional.cross_entropy
    program = exporter.export_train_step(model, loss_fn, optimizer, (x,), labels, target=target)
    report = exporter.check(
        program, model, (x,), runtime=runtime, loss_fn=loss_fn, optimizer=optimizer, labels=labels, steps=5
    )
    assert report.passed, report
    assert len(report.losses) == 5
    assert report.losses[-1][0] < report.losses[0][0]
