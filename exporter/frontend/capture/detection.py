"""The steps of torchvision's detectors that loop or branch over the boxes, done for all boxes at once."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from exporter._support.attributes import replaced
from exporter.frontend.raising import require

_MANY_COORDINATES = 4000


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Moves each class of boxes far from the others, as torchvision does unless there are many boxes."""
    high, low = (torch.cat([boxes.flatten(), boxes.new_full((1,), fill)]) for fill in (-math.inf, math.inf))
    are_many = torch.scalar_tensor(boxes.numel(), dtype=torch.int64) > _MANY_COORDINATES
    gap = high.max() - torch.where(are_many, low.min(), 0) + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes) * gap)[:, None], scores, iou_threshold)


def _pasted_rows(masks: Tensor, first: Tensor, last: Tensor, size: Any) -> Tensor:
    """Stretches each mask's rows linearly from `first` to `last` of `size` rows, with zeros around them."""
    require((last >= first - 1) & (last >= -1) & (first <= size), "a mask's box lies outside its image")
    rows, extent = torch.arange(size) - first[:, None], (last - first + 1)[:, None]
    scale = torch.full_like(extent, masks.shape[1]).to(masks.dtype) / extent.clamp(min=1)
    places = (scale * (rows + 0.5) - 0.5).clamp(0, masks.shape[1] - 1)[..., None]
    low, high = (
        masks.gather(1, (places.long() + step).clamp(0, masks.shape[1] - 1).expand(-1, -1, masks.shape[2]))
        for step in (0, 1)
    )
    share = places - places.floor()
    return torch.where(((rows >= 0) & (rows < extent))[..., None], low * (1 - share) + high * share, 0)


def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    """Each mask gets a border of zeros, and its box grows in proportion."""
    growth = (masks.shape[-1] + 2 * padding) / masks.shape[-1]
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * growth
    first, last = (centres - halves).long(), (centres + halves).long()
    masks = torch.nn.functional.pad(masks[:, 0], (padding,) * 4)
    for axis, size in enumerate(reversed(img_shape)):
        masks = _pasted_rows(masks.mT, first[:, axis], last[:, axis], size)
    return masks[:, None]


def _decode(coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    return coder.decode_single(codes, torch.cat(boxes)).unflatten(1, (codes.shape[1] // 4, 4))


def _for_any_proposals(postprocess: Callable[..., Any], coder_class: type) -> Callable[..., Any]:
    """With no proposals, `BoxCoder.decode` gives another rank. The detections are empty either way."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with replaced(coder_class, "decode", _decode):
            return postprocess(*args, **kwargs)

    return call


# By each module that users or torchvision call them through.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "torchvision.ops": batched_nms,
    "torchvision.ops.boxes": batched_nms,
    "torchvision.models.detection.roi_heads": paste_masks_in_image,
    "torchvision.models.detection.transform": paste_masks_in_image,
}


@contextlib.contextmanager
def tracing_detectors() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, stand_in in _STAND_INS.items():
            if module := sys.modules.get(name):
                stack.enter_context(replaced(module, stand_in.__name__, stand_in))
        if heads := sys.modules.get("torchvision.models.detection.roi_heads"):
            postprocess = _for_any_proposals(heads.RoIHeads.postprocess_detections, heads.det_utils.BoxCoder)
            stack.enter_context(replaced(heads.RoIHeads, "postprocess_detections", postprocess))
        yield
