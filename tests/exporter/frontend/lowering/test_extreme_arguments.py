"""Operators at arguments that are infinite, NaN or huge."""

import math

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.errors import InvalidValue

FAR = torch.tensor([math.inf, -math.inf, math.nan, 3e38, -3e38, 1e20, 0.3])
MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def assert_as_eager(model, *arguments):
    found = exporter.export(model, arguments, target="onnx").compile()(*arguments)
    torch.testing.assert_close(found, model(*arguments), equal_nan=True)


def far_points(axes):
    image = torch.arange(1.0, 3**axes + 1).reshape(1, 1, *[3] * axes)
    grid = torch.full((*[1] * axes, len(FAR), axes), 0.1)
    grid[..., 0] = FAR
    return image, grid


@pytest.mark.parametrize("axes", [2, 3])
def test_sampling_at_far_points(axes):
    def model(image, grid):
        modes = MODES[: 5 - axes]
        return [F.grid_sample(image, grid, mode, padding, False) for mode in modes for padding in PADDINGS]

    assert_as_eager(model, *far_points(axes))


def test_the_gradients_of_a_volume_at_far_points():
    def model(image, grid):
        backward, grad = torch.ops.aten.grid_sampler_3d_backward, torch.ones(1, 1, 1, 1, len(FAR))
        return [backward(grad, image, grid, 0, padding, False, [True, True]) for padding in range(3)]

    assert_as_eager(model, *far_points(3))


def test_zeta_of_huge_orders():
    assert_as_eager(
        torch.special.zeta, torch.tensor([[1e10], [2e13], [3e13], [1e30]]), torch.tensor([0.5, 1, 1.5, 30])
    )


def test_mode_refuses_a_nan():
    run = exporter.export(torch.mode, (torch.ones(3),), target="onnx").compile()
    assert run(torch.tensor([2.0, 1.0, 2.0])).values == 2
    with pytest.raises(InvalidValue, match="mode got a NaN"):
        run(torch.tensor([2.0, math.nan, 2.0]))


def test_orthogonal_polynomials_that_overflow():
    def model(x, degree):
        return [
            getattr(torch.special, name)(x, degree) for name in dir(torch.special) if "polynomial" in name
        ]

    x = torch.tensor([math.inf, -math.inf, math.nan, 3e38, -1e30, 1e10, 2.0**20])
    x, degree = torch.cartesian_prod(x, torch.tensor([0.0, 1, 2, 3, 5, 9, 30, 100, math.inf])).T.contiguous()
    found = exporter.export(model, (x, degree), target="onnx").compile()(x, degree)
    torch.testing.assert_close(found, model(x, degree), equal_nan=True, rtol=1e-5, atol=0)


PARTS = (0, 1, -2, 89, -89, 100, -100, 1e-30, 1e30, 3e38, math.inf, -math.inf, math.nan)
UNARY = "exp expm1 log log1p sqrt rsqrt reciprocal sin cos tan sinh cosh tanh sigmoid"


@pytest.mark.parametrize("name", [*UNARY.split(), "div", "pow"])
def test_a_complex_result_is_finite_exactly_where_eagers_is(name):
    def model(*operands):
        return getattr(torch, name)(*operands)

    z = torch.tensor([complex(real, imag) for real in PARTS for imag in PARTS])
    operands = (z,) if name in UNARY.split() else (z[:, None], z)
    found = exporter.export(model, operands, target="onnx").compile()(*operands)

    def agrees(expected):
        is_close = (expected.cdouble() - found).abs() <= 1e-4 * expected.cdouble().abs() + 1e-36
        return torch.where(expected.isfinite(), is_close, ~found.isfinite())

    # Eager's own intermediates may overflow or lose the angle, and then complex128 gives the right result.
    assert (agrees(model(*operands)) | agrees(model(*(x.cdouble() for x in operands)).cfloat())).all()


def test_an_infinity_that_stops_eigh_is_refused():
    matrix = torch.eye(3) + 0.1
    run = exporter.export(lambda a: torch.linalg.eigvalsh(a), (matrix,), target="onnx").compile()
    matrix[2, 0] = math.inf
    with pytest.raises(InvalidValue, match="holds an infinity"):
        run(matrix)


def test_the_residuals_of_a_deficient_matrix_are_refused_only_if_they_are_read():
    def part(name):
        return lambda a, b: getattr(torch.linalg.lstsq(a, b, driver="gelsd"), name)

    full, deficient, b = torch.eye(4, 2) + 1, torch.ones(4, 2), torch.arange(4.0)[:, None]
    assert_as_eager(part("residuals"), full, b)
    assert_as_eager(part("solution"), deficient, b)
    assert part("residuals")(deficient, b).numel() == 0
    with pytest.raises(InvalidValue, match="lacks full rank"):
        exporter.export(part("residuals"), (full, b), target="onnx").compile()(deficient, b)
