import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import exporter
from exporter.checking.free_run import FreeRun
from exporter.checking.training_calls import Training, TrainingCalls


class Counting(optim.SGD):
    """Scales each step by a function of how many came before it."""

    def __init__(self, parameters, factor):
        super().__init__(parameters, lr=0.5)
        self.calls, self.factor = 0, factor

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.factor(self.calls)
        self.calls += 1
        super().step()


@pytest.fixture
def problem():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))


def plain_step(model, x, y, **options):
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    return exporter.export_train_step(model, F.cross_entropy, optimizer, (x,), y, target="onnx", **options)


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(
    ("factor", "verdict"),
    [
        (lambda calls: 1, "pass"),
        (lambda calls: (calls + 1) % 2, "wrong"),
        (lambda calls: 0.95**calls, "wrong"),
    ],
    ids=["constant", "every second call", "decaying"],
)
def test_a_count_in_the_optimizer_that_the_program_lacks(problem, factor, verdict, precision):
    model, x, y = problem
    program, optimizer = plain_step(model, x, y, precision=precision), Counting(model.parameters(), factor)
    report = exporter.check(
        program, model, (x,), loss_fn=F.cross_entropy, optimizer=optimizer, labels=y, steps=4
    )
    assert report.verdict == verdict, report
    assert ("state outside the tensors" in str(report)) == (verdict == "wrong")
    assert optimizer.calls == 0


def test_a_run_that_ends_far_from_eager_is_wrong(problem):
    model, x, y = problem
    program, training = (
        plain_step(model, x, y),
        Training(model, F.cross_entropy, optim.SGD(model.parameters(), 0.5)),
    )
    free = FreeRun(TrainingCalls(training, program.manifest, [((x, y), {})] * 3, None, None))
    step = program.compile()
    for _ in range(3):
        step(x, y)
    assert [row.verdict for row in free.judge(free.losses, step.state)] == ["pass", "pass"]
    step(x, y)
    assert [row.verdict for row in free.judge(free.losses, step.state)] == ["pass", "wrong"]


def test_the_drift_of_unstable_training_passes():
    class Logistic(nn.Module):
        """At a rate of 1, a step maps the weight w to 3.9 w (1 - w), which is chaotic."""

        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.tensor([0.31, 0.57]))

        def forward(self):
            return (1.3 * self.w**3 - 1.45 * self.w**2).sum()

    model = Logistic()
    optimizer = optim.SGD(model.parameters(), 1)
    program = exporter.export_train_step(model, None, optimizer, (), target="onnx", precision="f16")
    report = exporter.check(program, model, optimizer=optimizer, steps=20)
    assert report.passed, report
    assert max(abs(ours - eager) for ours, eager in report.losses) > 0.02
