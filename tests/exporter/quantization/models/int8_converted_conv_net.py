"""A calibrated convolution and linear layer become int8 modules between a quantize and a dequantize."""

import torch
from torch import nn
from torch.ao import quantization

torch.manual_seed(0)


def build():
    layers = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, 3, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(27, 4),
        quantization.DeQuantStub(),
    ).eval()
    layers.qconfig = quantization.get_default_qconfig("x86")
    layers = quantization.prepare(quantization.fuse_modules(layers, [["1", "2"]]))
    with torch.no_grad():
        layers(torch.randn(16, 2, 5, 5))
    return quantization.convert(layers)


model = build().eval()
example_inputs = (torch.randn(2, 2, 5, 5),)
other_inputs = [(5 * torch.randn(2, 2, 5, 5),)]
