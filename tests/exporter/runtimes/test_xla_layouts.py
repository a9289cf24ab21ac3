import pytest
import torch
from torch import nn

import exporter
from exporter.runtimes.refinement import find_operations, parse
from exporter.runtimes.xla_layouts import keep_channels_last


class Branching(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x).square().sum() if x.sum() > 0 else x.sum()


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (
            lambda: (nn.Conv2d(3, 4, (2, 3), (2, 1), 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 1)),
            (2, 3, 8, 7),
        ),
        (lambda: (nn.Conv1d(4, 6, 3, dilation=2, groups=2), nn.Tanh()), (3, 4, 9)),
        (lambda: (nn.ConvTranspose3d(2, 3, (1, 2, 3), 2),), (1, 2, 3, 4, 5)),
    ],
)
def test_convolutions_in_a_branch_get_the_fast_layout_and_stay_right(layers, shape):
    torch.manual_seed(0)
    model, x = Branching(*layers()), torch.rand(shape, requires_grad=True)
    program = exporter.export_gradients(model, (x,))
    report = exporter.check(program, model, (x,), other_inputs=[(-x.detach(),)])
    assert report.passed, report

    module = parse(program.text.encode())
    keep_channels_last(module)
    spatial = ", ".join(map(str, range(x.dim() - 2)))
    layouts = {str(each.attributes["dimension_numbers"]) for each in find_operations(module, "convolution")}
    assert layouts == {f"#stablehlo.conv<[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]>"}
