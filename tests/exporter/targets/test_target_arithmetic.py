"""Float arithmetic at the ends of the range, where a target's own operations are weaker than PyTorch's."""

import math

import pytest
import torch

import exporter
from exporter.errors import InvalidValue


def spread(count, lowest_exponent, seed):
    """Floats of both signs, with exponents up to float32's highest."""
    random = torch.Generator().manual_seed(seed)
    exponents = torch.randint(lowest_exponent, 128, (count,), generator=random)
    signs = torch.randint(2, (count,), generator=random) * 2 - 1
    return (torch.rand(count, generator=random) + 1) * 2.0**exponents * signs


def on(target, model, *arguments):
    return exporter.export(model, arguments, target=target).compile()(*arguments)


def test_sines_of_any_angle_on_tosa():
    special = [0, -0.0, 1e-30, 0.75, 1e7, torch.finfo(torch.float32).max, math.inf, math.nan]
    x = torch.cat([spread(5000, -3, 0), torch.tensor(special), torch.arange(1000) * (math.pi / 2)])

    def model(x):
        return x.sin(), x.cos(), x.tan()

    for found, exact in zip(on("tosa", model, x), model(x.double()), strict=True):
        torch.testing.assert_close(found, exact.float(), rtol=1e-5, atol=0, equal_nan=True)


def test_quotients_and_remainders_of_any_size_on_tosa():
    a = torch.cat([spread(2000, -120, 1), spread(2000, 118, 2), torch.tensor([1e38, 3e38, 5.0])])
    b = torch.cat([spread(3000, -100, 3), spread(1000, 118, 4), torch.tensor([2e38, 1e38, math.inf])])
    quotient, fixed, whole, left = on(
        "tosa", lambda a, b: (a / b, a / 2e38, (a / a).floor(), a.fmod(b)), a, b
    )
    torch.testing.assert_close((quotient, fixed), (a / b, a / 2e38), rtol=3e-7, atol=1.2e-38)
    assert (whole == 1).all()
    assert torch.equal(left, a.double().fmod(b.double()).float())


@pytest.mark.parametrize("target", ["stablehlo", "onnx", "linalg"])
def test_the_sign_of_a_nan_is_read(target):
    signs = torch.tensor([math.nan, -0.0, 0.0, 1e-40])
    signs = torch.cat([signs, -signs])

    def model(x, half, double):
        return torch.ones(8).copysign(x), half.signbit(), double.signbit()

    arguments = signs, signs.half(), signs.double()
    torch.testing.assert_close(on(target, model, *arguments), model(*arguments))


def test_the_sign_of_a_nan_is_refused_where_it_cannot_be_read():
    run = exporter.export(lambda x: x.signbit(), (torch.ones(2),), target="tosa").compile()
    assert run(torch.tensor([-0.0, 2.0])).tolist() == [True, False]
    with pytest.raises(InvalidValue, match="cannot read the sign of a NaN"):
        run(torch.tensor([-0.0, math.nan]))


@pytest.mark.parametrize("target", ["linalg", "tosa"])
def test_terms_that_the_compiler_can_prove_equal_are_all_counted(target):
    def model(small, whole, x):
        always = small.long() >= 0
        counts = always.sum(), (always * 2).prod(), (whole.clamp(0, 5) < 9).sum(), ((x > 0) | ~(x > 0)).sum()
        return torch.stack(counts), always.float().mean(), torch.where(always, 2.0, x).sum()

    arguments = torch.arange(5, dtype=torch.uint8), torch.arange(5) - 2, torch.ones(5)
    torch.testing.assert_close(on(target, model, *arguments), model(*arguments))
