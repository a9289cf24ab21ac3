"""An image of dynamic size is padded if need be, mixed within windows of four by four, and cropped back."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class ImageWindowsPaddedIfNeeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, image):
        batch, height, width, channels = image.shape
        below, right = -height % 4, -width % 4
        if below > 0 or right > 0:
            image = F.pad(image, (0, 0, 0, right, 0, below))
        rows, columns = (height + below) // 4, (width + right) // 4
        windows = (
            image.view(batch, rows, 4, columns, 4, channels)
            .permute(0, 1, 3, 5, 2, 4)
            .reshape(-1, channels, 16)
        )
        mixed = self.mix(windows).view(batch, rows, columns, channels, 4, 4).permute(0, 1, 4, 2, 5, 3)
        return mixed.reshape(batch, rows * 4, columns * 4, channels)[:, :height, :width]


model = ImageWindowsPaddedIfNeeded().eval()
example_inputs = (torch.randn(1, 10, 7, 3),)
dynamic_shapes = ({1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
other_inputs = [(torch.randn(1, 8, 12, 3),), (torch.randn(1, 5, 16, 3),), (torch.randn(1, 3, 6, 3),)]
