import pytest
import torch
from torch import func, nn

import exporter


class PerSample(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, rows):
        def loss(parameters, row):
            return func.functional_call(self.net, parameters, (row,)).square().sum()

        return func.vmap(func.grad(loss), in_dims=(None, 0))(dict(self.net.named_parameters()), rows)


def curve(x):
    return (x.sin() * x.sum()).softmax(-1)


MODELS = {
    "vmap": lambda x: func.vmap(torch.outer)(x, x.cos()),
    "grad": func.grad(lambda x: curve(x).square().sum()),
    "jvp": lambda x: func.jvp(curve, (x,), (x.cos(),)),
    "jacrev": lambda x: func.jacrev(curve)(x[0]),
    "hessian": lambda x: func.hessian(lambda it: curve(it)[0])(x[0]),
    "per_sample": PerSample(),
}


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
@pytest.mark.parametrize("name", MODELS)
def test_transforms_export(name, export):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    report = exporter.check(export(MODELS[name], (x,), target="onnx"), MODELS[name], (x,))
    assert report.passed, str(report)
