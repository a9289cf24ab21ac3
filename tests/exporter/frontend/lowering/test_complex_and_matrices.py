"""Complex tensors, Fourier transforms and linear algebra, beyond what PyTorch's own samples cover."""

import pytest
import torch

import exporter
from tests.exporter.frontend.lowering.agreement import AT_LEAST_TWO, agree, randn

linalg = torch.linalg


def test_complex_inputs_parameters_and_lazy_views():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(randn(3, 3, seed=1, dtype=torch.complex64).detach())

        def forward(self, z, x):
            changed = z.clone()
            changed.imag[0] = x[0]
            changed[1] *= 2j
            mixed = torch.cat([z.conj() @ self.weight.mH, x]).exp() / (1 - 2j)
            return (
                changed,
                mixed,
                z.conj().imag,
                z.abs() + z.angle(),
                torch.where(x > 0, z.sqrt(), x + 0j).sum(0),
            )

    agree(Model(), (randn(2, 3, dtype=torch.complex64), randn(2, 3, seed=2)))


@pytest.mark.parametrize("length", [1, 17, 360, 1009])
def test_transforms_of_any_length(length):
    def model(x):
        return torch.fft.irfft(torch.fft.rfft(x) * 1j, n=length), torch.fft.ifft(x, norm="ortho")

    agree(model, (randn(2, length),), targets=["onnx"])


def test_a_long_transform_is_accurate_and_small():
    x = randn(1 << 16).detach()
    program = exporter.export(torch.fft.fft, (x,), target="onnx")
    assert exporter.check(program, torch.fft.fft, (x,)).passed
    assert sum(map(len, program.artifact.files["model.onnx.data"])) < 4 * x.nbytes


def test_a_transform_of_dynamic_length():
    calls = [(randn(2, length),) for length in (10, 7, 2500)]
    agree(
        lambda x: torch.fft.fft(x),
        *calls,
        gradients=False,
        dynamic_shapes={"x": {1: AT_LEAST_TWO}},
        targets=["onnx"],
    )


def test_stft_and_back():
    def model(x):
        window = torch.hann_window(16)
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum * 2, 16, 4, window=window, length=40)

    agree(model, (randn(2, 40),), targets=["onnx"])


def test_factorizations_with_a_dynamic_batch():
    def model(a):
        positive = a @ a.mT + torch.eye(4)
        return (
            linalg.cholesky(positive),
            linalg.solve(a, positive),
            linalg.det(a.mT),
            linalg.slogdet(a),
            linalg.qr(a),
        )

    agree(
        model,
        (randn(2, 4, 4),),
        (randn(5, 4, 4, seed=1),),
        dynamic_shapes={"a": {0: AT_LEAST_TWO}},
        targets=["onnx"],
    )


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_jacobi_on_deficient_and_extreme_matrices(scale):
    def model(a):
        u, s, vh = linalg.svd(a * scale)
        values, vectors = linalg.eigh((a + a.mT) * scale)
        rebuilt = (
            (u * (s / scale)[..., None, :]) @ vh,
            (vectors * (values / scale)[..., None, :]) @ vectors.mT,
        )
        return *rebuilt, u.mT @ u, vh @ vh.mT, vectors.mT @ vectors

    thin = randn(7, 2).detach()
    a = torch.stack([randn(7, 7).detach(), thin @ thin.mT, torch.zeros(7, 7), torch.ones(7, 7), torch.eye(7)])
    results = exporter.export(model, (a,), target="onnx").compile()(a)
    for actual, expected in zip(results, [a, a + a.mT, *[torch.eye(7).expand_as(a)] * 3], strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_ldl_of_indefinite_matrices():
    def model(a, b):
        factors, pivots = linalg.ldl_factor(a)
        return factors, pivots, linalg.ldl_solve(factors, pivots, b)

    a = randn(8, 6, 6).detach()
    assert (linalg.ldl_factor(a).pivots < 0).any()
    agree(model, (a, a[0] + 1), gradients=False, targets=["onnx"])


def test_a_singular_matrix_is_an_error_only_where_eager_raises():
    a = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]]])
    for model in (linalg.cholesky, linalg.inv, lambda a: linalg.solve(a, a[0]), linalg.lu_factor):
        run = exporter.export(lambda a, model=model: model(a), (a,), target="onnx").compile()
        torch.testing.assert_close(run(a[[0, 0]]), model(a[[0, 0]]))
        with pytest.raises(exporter.InvalidValue, match=r"singular|not positive definite"):
            run(a)
    agree(
        lambda a: (linalg.lu_factor_ex(a), linalg.cholesky_ex(a).info, linalg.det(a)), (a,), gradients=False
    )
