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
