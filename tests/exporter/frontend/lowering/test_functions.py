"""Elementwise functions over their whole domain."""

import math

import pytest
import torch
from torch import special
from torch.nn import functional as F

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, math.inf, -math.inf, math.nan]


def domain(dtype, largest=2):
    sizes = torch.logspace(-6, largest, 97, dtype=torch.float64) * 1.0137
    return torch.cat([sizes, -sizes, torch.linspace(-9.7, 9.9, 41), torch.tensor(EDGES)]).to(dtype)


PLAIN = "asin acos atan sinh cosh asinh acosh atanh angle lgamma digamma erfinv frexp logit sinc frac"
SPECIAL = """
    erfcx ndtri log_ndtr entr i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai modified_bessel_k0
    modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
"""
UNARY = {
    **{name: getattr(torch, name) for name in PLAIN.split()},
    **{name: getattr(special, name) for name in SPECIAL.split()},
    "trigamma": lambda x: torch.polygamma(1, x.abs()),
    "small trigamma": lambda x: torch.polygamma(1, x.abs().clamp(1, 2)),
    "polygamma": lambda x: torch.polygamma(3, x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_unary(matches_eager, name, dtype):
    matches_eager(lambda x: UNARY[name](x), domain(dtype), gradients=False)


ACTIVATIONS = """
    relu relu6 elu selu celu leaky_relu gelu silu mish softplus softsign logsigmoid hardtanh hardsigmoid
    hardswish hardshrink softshrink tanhshrink
"""


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation_at_kinks_and_infinities(matches_eager, name):
    x = torch.tensor([*EDGES[:-3], 3, -3, 6, 20, 100, -100])
    matches_eager(lambda x: getattr(F, name)(x), x)
    matches_eager(lambda x: getattr(F, name)(x), torch.tensor(EDGES), gradients=False)


PAIRWISE = """
    hypot copysign fmax fmin logaddexp logaddexp2 nextafter igamma igammac atan2 fmod remainder floor_divide
    pow xlogy heaviside isclose ldexp
"""
BINARY = {
    **{name: getattr(torch, name) for name in PAIRWISE.split()},
    "zeta": special.zeta,
    "chebyshev": special.chebyshev_polynomial_t,
    "hermite": special.hermite_polynomial_h,
    "legendre": special.legendre_polynomial_p,
    "laguerre": special.laguerre_polynomial_l,
}


@pytest.mark.parametrize("name", BINARY)
def test_binary(matches_eager, name):
    values = torch.tensor([*EDGES, 3.0, -3.25, 7.5, 0.01])
    # PyTorch returns an uninitialised number for these two of NaN.
    first = values[~values.isnan()] if name in ("legendre", "laguerre") else values
    matches_eager(lambda a, b: BINARY[name](a, b), first[:, None], values, gradients=False)


HALF = torch.linspace(-0.4, 0.4, 9).half()
MIXED = {
    "half by a large scale": (lambda x, scale: (x * scale, x / (1 / scale)), HALF, torch.tensor(65536.0)),
    "half remainder": (lambda x: (x % 0.1, x.fmod(0.1), x // 0.1), HALF),
    "bytes": (
        lambda x: [x.view(it) for it in (torch.uint8, torch.int16, torch.int64)],
        torch.tensor([[1.5, -3e9]]),
    ),
    "words": (lambda x: x.view(torch.int32), torch.tensor([200, 1, 255, 130], dtype=torch.uint8)),
    "equal": (lambda x: (torch.equal(x, x + 1), x.allclose(x + 1e-9)), (3,)),
    "windows": (
        lambda x: [
            getattr(torch, f"{kind}_window")(length, periodic) + x
            for kind in ("hann", "hamming", "blackman", "bartlett", "kaiser")
            for length, periodic in ((8, True), (7, False), (1, True))
        ],
        (),
    ),
    "fake quantization": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15), (20,)),
}


@pytest.mark.parametrize("name", MIXED)
def test_formats(matches_eager, name):
    matches_eager(*MIXED[name], gradients=name == "fake quantization")


def test_incomplete_gamma_of_large_shapes(matches_eager):
    a = torch.tensor([30, 1e3, 9e4, 2e5, 1e9], dtype=torch.float64)[:, None]
    x = a + a.sqrt() * torch.tensor([-3, -0.1, 0, 1, 2])
    matches_eager(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), a, x, gradients=False)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_integer_arithmetic(matches_eager, dtype):
    def model(a, b):
        return (
            torch.gcd(a, b),
            torch.lcm(a, b),
            a // b,
            a % b,
            a.fmod(b),
            a**3,
            a << b,
            a >> b,
            a.ldexp(b % 4),
        )

    values = torch.tensor([1, -1, 2, 7, -9, 12, 60, 127]).to(dtype)
    matches_eager(model, torch.cat([values, values[:1] * 0])[:, None], values, targets=("onnx", "stablehlo"))
