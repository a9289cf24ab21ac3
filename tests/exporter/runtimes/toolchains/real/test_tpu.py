import dataclasses
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import exporter
from exporter.errors import RuntimeFailure, RuntimeTimeout, RuntimeUnavailable, UsageError
from exporter.runtimes import get_runtime
from exporter.targets import get_target
from tests.exporter.targets import small_models
from tests.exporter.targets.narrow_cases import failures
from tests.exporter.targets.tpu_cases import TPU_CASES

pytestmark = pytest.mark.toolchain
TARGET, INTERPRETER, SIMULATOR = "tpu-top", "tpu-interpreter", "tpu-simulator"


def export(model, *args):
    return exporter.export(model, args, target=TARGET)


@pytest.mark.parametrize("group", TPU_CASES)
def test_every_case_on_the_interpreter(group):
    assert not failures(get_target(TARGET), get_runtime(INTERPRETER, TARGET), TPU_CASES[group])


def test_integer_arithmetic_is_exact_up_to_the_limit():
    def model(a, b):
        return a // b, a % b, a & b, a | b, a ^ b, a >> 3, (a * 0 * -1).float().signbit(), a[1:].sum()

    a, b = torch.tensor([2**24 - 9, -(2**23) - 1, 0, 4097 * 41]), torch.tensor([3, 7, -5, -41])
    assert exporter.check(export(model, a, b), model, (a, b)).passed


def test_an_expansion_that_truncates_floats():
    model, x = nn.Upsample(scale_factor=0.6, mode="bilinear"), torch.randn(1, 2, 5, 5)
    assert exporter.check(export(model, x), model, (x,)).passed


def test_an_integer_past_the_limit_is_refused():
    run = export(lambda x: x * x % 7, torch.tensor([3])).compile()
    with pytest.raises(RuntimeUnavailable, match=r"exact only below 2\^24"):
        run(torch.tensor([4097]))
    with pytest.raises(UsageError, match="16777217"):
        run(torch.tensor([2**24 + 1]))
    assert run(torch.tensor([4095])) == 4095**2 % 7


def test_modules_take_turns_and_outlive_a_crash():
    x = torch.ones(2)
    first, second = (export(lambda x, n=n: x * torch.tensor([n, 5.0]), x) for n in (2, 3))
    runs = first.compile(), second.compile()
    files = {**first.artifact.files, "model.mlir": first.text.replace("top.Mul", "top.Nope").encode()}
    with pytest.raises(RuntimeFailure, match="the full log is") as caught:
        get_runtime(INTERPRETER, TARGET).load(dataclasses.replace(first.artifact, files=files), {})
    assert "top.Nope" in Path(str(caught.value).rpartition(" is ")[2]).read_text()
    with pytest.raises(RuntimeTimeout):
        first.compile(options={"timeout": "0.001"})
    assert [run(x).tolist() for run in (*runs, *runs)] == [[2, 5], [3, 5]] * 2


def test_what_the_chip_and_its_compiler_get_wrong_is_avoided():
    def model(x, y):
        hidden = torch.full_like(x, -torch.inf).where(x > 9, -torch.inf + y.abs())
        return x.relu(), x == y, x < y, x.amax(), hidden.amax(), y * 1e10, torch.arange(3.0), y

    args = torch.tensor([-0.0, torch.nan, 2.0, -3.0]), torch.tensor([0.0, 1.0, 3.0, -3.0])
    report = exporter.check(export(model, *args), model, args, runtime=SIMULATOR)
    assert report.passed, report


@pytest.mark.parametrize(("chip", "mode"), [("bm1684x", "F16"), ("bm1690", "BF16")])
def test_a_bmodel_is_checked_at_its_precision_and_kept(chip, mode, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(2, 8)
    program, options = export(model, x), {"chip": chip, "mode": mode, "bmodel": str(tmp_path / "m.bmodel")}
    report = exporter.check(program, model, (x,), runtime=SIMULATOR, options=options)
    assert report.passed and report.rows[0].error > 1e-6, report
    assert re.search(rf"{chip} in {mode}; the compiler estimates [\d,]+ cycles", str(report))
    assert chip.upper().encode() in (tmp_path / "m.bmodel").read_bytes()


def transformer_without_dropout():
    model, *rest = small_models.transformer()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    return model, *rest


@pytest.mark.parametrize("make", [small_models.cnn, transformer_without_dropout])
def test_five_steps_of_training_on_the_chip(make):
    small_models.check_training(make, TARGET, SIMULATOR)


@pytest.mark.parametrize("mode", ["F32", "BF16"])
def test_large_angles_and_divisors_on_the_chip(mode):
    def model(x, a, b):
        return x.sin(), x.cos(), a / b

    angles = [1e7, -3e38, 3000.0, 1e5, -0.5, 17.0] if mode == "F32" else [-0.5, 3.0, 17.0, 40.0, -64.0, 100.0]
    arguments = torch.tensor(angles), torch.tensor([1e38, 3e38, 1.0]), torch.tensor([2e38, 1e38, 3.0])
    run = exporter.export(model, arguments, target="tpu-top").compile("tpu-simulator", options={"mode": mode})
    rounding = 1e-5 if mode == "F32" else 2e-2
    torch.testing.assert_close(run(*arguments), model(*arguments), rtol=rounding, atol=rounding)
