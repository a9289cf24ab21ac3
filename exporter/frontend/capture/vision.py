"""torchvision's sampling operators in plain PyTorch, whose gradients autograd then finds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from exporter.frontend.raising import require

# With an adaptive sampling ratio, how many times the image's size a region may have.
_LARGEST_REGION = 2


def _neighbours(places: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """roi_align's two pixels and their weights, on a new last axis. A place just off the edge counts."""
    is_inside = (places >= -1) & (places <= size)
    places = torch.where(is_inside, places, 0).clamp(0, size - 1)
    low = places.floor()
    pixels = torch.stack([low, low + 1], -1).long().clamp(0, size - 1)
    return pixels, torch.stack([1 - (places - low), places - low], -1) * is_inside[..., None]


def _samples(start: Tensor, extent: Tensor, bins: int, ratio: int, size: Any) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin averages and their weights: [regions, bins, taps]."""
    width = extent / bins
    if ratio > 0:
        counts, most = torch.full_like(width, ratio), ratio
    else:
        counts, most = width.ceil(), (_LARGEST_REGION * size + bins - 1) // bins + 1
        require(~(counts > most), "a region of roi_align is over twice as large as its image")
    counts, width = counts[:, None, None], width[:, None, None]
    steps, divisor = torch.arange(most, dtype=start.dtype), counts.clamp(min=1)
    places = start[:, None, None] + torch.arange(bins)[:, None] * width + (steps + 0.5) * width / divisor
    pixels, weights = _neighbours(places, size)
    return pixels.flatten(2), (weights * ((steps < counts) / divisor)[..., None]).flatten(2)


def roi_align(
    x: Tensor, regions: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Tensor:
    batch, channels, height, width = x.shape
    regions = regions.detach()
    image, corners = regions[:, 0].long(), regions[:, 1:] * scale - 0.5 * aligned
    require((image >= 0) & (image < batch), "a region of roi_align names no image of the batch")
    image, extents = image.clamp(0, batch - 1), corners[:, 2:] - corners[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    ys, y_weights = _samples(corners[:, 1], extents[:, 1], rows, ratio, height)
    xs, x_weights = _samples(corners[:, 0], extents[:, 0], columns, ratio, width)
    ys = ys + image[:, None, None] * height
    if ratio <= 0:  # There are as many taps as pixels, so each bin's weights become a dense row.
        down, across = (
            ((pixels[..., None] == torch.arange(size)) * weights[..., None]).sum(2)
            for pixels, weights, size in ((ys, y_weights, batch * height), (xs, x_weights, width))
        )
        lines = down @ x.transpose(1, 2).reshape(batch * height, channels * width)
        return (lines.unflatten(2, (channels, width)) @ across.mT[:, None]).transpose(1, 2).contiguous()
    pixels = x.permute(0, 2, 3, 1).reshape(batch * height * width, channels)
    total = x.new_zeros(())
    for y, y_weight in zip(ys.unbind(2), y_weights.unbind(2), strict=True):
        for at, x_weight in zip(xs.unbind(2), x_weights.unbind(2), strict=True):
            taps = torch.nn.functional.embedding(y[:, :, None] * width + at[:, None], pixels)
            total = total + taps * (y_weight[:, :, None] * x_weight[:, None])[..., None]
    return total.permute(0, 3, 1, 2).contiguous()


def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *geometry: Any
) -> Tensor:
    *steps, groups, offset_groups, has_mask = geometry
    (batch, channels, *sizes), kernel, output = x.shape, weight.shape[2:], offset.shape[2:]
    shifts = offset.reshape(batch, offset_groups, *kernel, 2, *output)
    sides = []
    for axis in (0, 1):
        stride, padding, dilation = steps[axis::2]
        if output[axis] != (sizes[axis] + 2 * padding - dilation * (kernel[axis] - 1) - 1) // stride + 1:
            raise RuntimeError("the offsets of deform_conv2d do not have the size of its result")
        grid = torch.arange(kernel[axis])[:, None] * dilation + torch.arange(output[axis]) * stride - padding
        places = shifts[:, :, :, :, axis] + (grid[None, :, None, :] if axis else grid[:, None, :, None])
        low = places.detach().floor()
        sides.append([
            (pixel.long().clamp(0, sizes[axis] - 1), share * ((pixel >= 0) & (pixel < sizes[axis])))
            for pixel, share in ((low, 1 - (places - low)), (low + 1, places - low))
        ])  # fmt: skip
    planes, columns = x.reshape(batch, offset_groups, channels // offset_groups, -1), x.new_zeros(())
    for y, y_share in sides[0]:
        for at, x_share in sides[1]:
            pixels = (y * sizes[1] + at).flatten(2)[:, :, None].expand(-1, -1, planes.shape[2], -1)
            columns = columns + planes.gather(3, pixels) * (y_share * x_share).flatten(2)[:, :, None]
    if has_mask:
        columns = columns * mask.reshape(batch, offset_groups, 1, -1)
    result = weight.reshape(groups, weight.shape[0] // groups, -1) @ columns.reshape(
        batch, groups, -1, output[0] * output[1]
    )
    return result.reshape(batch, weight.shape[0], *output) + bias[:, None, None]
