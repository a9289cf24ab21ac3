"""A rotary embedding rebuilds its buffer of angles whenever a longer sequence arrives."""

import torch
from torch import nn

torch.manual_seed(0)


class RotaryTableGrowsOnDemand(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.tensor([1.0, 0.3, 0.05]))
        self.grow(8)

    def grow(self, length):
        self.register_buffer(
            "angles", torch.outer(torch.arange(length).float(), self.rates), persistent=False
        )

    def forward(self, heads):
        length = heads.size(1)
        if length > self.angles.size(0):
            self.grow(length)
        cos, sin = self.angles[:length].cos(), self.angles[:length].sin()
        left, right = heads.chunk(2, dim=-1)
        return torch.cat([left * cos - right * sin, left * sin + right * cos], dim=-1)


model = RotaryTableGrowsOnDemand().eval()
example_inputs = (torch.randn(2, 5, 6),)
dynamic_shapes = ({1: torch.export.Dim.DYNAMIC},)
other_inputs = [(torch.randn(2, n, 6),) for n in (13, 3)]
