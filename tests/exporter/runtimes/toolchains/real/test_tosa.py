import dataclasses

import pytest
import torch

import exporter
from exporter.errors import RuntimeFailure, RuntimeTimeout
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets import small_models
from tests.exporter.targets.narrow_cases import NARROW_CASES, failures

pytestmark = pytest.mark.toolchain
REFERENCE = "tosa-reference"


@pytest.mark.parametrize("group", NARROW_CASES)
def test_every_case_is_valid_and_right(group):
    assert not failures(get_target("tosa"), get_runtime(REFERENCE, "tosa"), NARROW_CASES[group])


@pytest.mark.parametrize("make", [small_models.cnn, small_models.transformer])
def test_five_steps_of_training(make):
    small_models.check_training(make, "tosa", REFERENCE)


def test_a_failure_is_short_and_names_its_log():
    class Overflowing(type(get_target("tosa"))):
        limits = dataclasses.replace(get_target("tosa").limits, wraps_sums=True)

    x = torch.tensor([2**31 - 1], dtype=torch.int32)
    run = exporter.export(lambda x: x + 1, (x,), target=Overflowing()).compile(REFERENCE)
    with pytest.raises(RuntimeFailure, match=r"(?s)tosa_reference_model failed.*REQUIRE.*the full log is"):
        run(x)


def test_the_time_limit():
    program = exporter.export(lambda x: x @ x @ x, (x := torch.ones(2000, 2000),), target="tosa")
    with pytest.raises(RuntimeTimeout):
        program.compile(REFERENCE, {"timeout": "0.05"})(x)


def test_tanh_keeps_its_digits_near_zero():
    x = torch.logspace(-6, 0, 200)
    result = exporter.export(torch.nn.Tanh(), (x,), target="tosa").compile(REFERENCE)(x)
    torch.testing.assert_close(result, x.tanh(), rtol=6e-7, atol=0)
