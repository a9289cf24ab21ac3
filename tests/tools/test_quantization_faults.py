import pytest
import torch

from conformance.harness import oracle
from conformance.jobs import Job
from conformance.results import Verdict
from tools.quantization_faults import FAULTS


def verdict_on(target):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8)).eval()
    x = torch.randn(8, 16)
    case = oracle.Case(model, (x,), calibration=[(x * 0.75,)])
    return oracle.judge_on(case, Job("fuzz", target, quantize="int8").export_options).verdict


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_no_tie(name):
    with FAULTS[name].planted():
        assert verdict_on("stablehlo") is Verdict.WRONG


def test_the_model_passes_without_one():
    assert verdict_on("stablehlo") is Verdict.PASS
