import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from conformance.harness import oracle
from conformance.results import Verdict


def check(model, x, **options):
    return exporter.check(exporter.export(model, (x,), target="onnx"), model, (x,), **options)


def diverged(activation=nn.ReLU):
    model = nn.Sequential(nn.Linear(3, 2), activation())
    model[0].weight.data.fill_(torch.nan)
    return model


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_nan_weights_do_not_pass_the_program_of_another_model(export):
    x = torch.ones(2, 3)
    report = exporter.check(export(diverged(nn.Tanh), (x,), target="onnx"), diverged(nn.Sigmoid), (x,))
    assert report.verdict == "inconclusive"
    assert "nothing was compared; the model's 0.weight holds NaN" in str(report)


def test_nan_weights_behind_other_outputs_and_infinite_inputs():
    model = diverged()
    assert check(lambda x: (model(x), x + 1), torch.ones(2, 3)).verdict == "inconclusive"
    assert check(model, torch.tensor([1, 2, -torch.inf])).verdict == "inconclusive"


def test_a_training_step_with_a_nan_loss():
    model, x, y = diverged(), torch.ones(2, 3), torch.tensor([0, 1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    program = exporter.export_train_step(model, F.cross_entropy, optimizer, (x,), y, target="onnx")
    report = exporter.check(program, model, (x,), loss_fn=F.cross_entropy, optimizer=optimizer, labels=y)
    assert report.verdict == "inconclusive"


def test_nan_from_finite_inputs_needs_a_number_beside_it():
    x = -torch.ones(3)
    assert check(torch.log, x).verdict == "inconclusive"
    assert check(torch.log, x, other_inputs=[(-x,)]).passed
    assert check(torch.log, torch.tensor([-1.0, 2])).passed
    report = check(lambda x: (x.log(), x.exp()), x)
    assert report.passed and "output.0 holds NaN" in report.notes[0]


def test_nan_answers_a_nan_input():
    assert check(torch.sum, torch.tensor([1, torch.nan])).passed


def test_a_number_in_the_place_of_nan_is_wrong():
    x = -torch.ones(3)
    assert exporter.check(exporter.export(torch.exp, (x,), target="onnx"), torch.log, (x,)).verdict == "wrong"


@pytest.mark.parametrize(("is_evidence", "verdict"), [(True, Verdict.PASS), (False, Verdict.INCONCLUSIVE)])
def test_only_samples_may_lie_outside_the_domain(is_evidence, verdict):
    case = oracle.Case(torch.log, (-torch.ones(3),), nan_is_evidence=is_evidence)
    assert oracle.judge_on(case, "onnx").verdict is verdict
