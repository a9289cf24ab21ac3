"""The custom operators of other libraries, in plain PyTorch. They go by name, so nothing is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exporter.frontend import torch_private
from exporter.frontend.extensions import USER_RULES

from . import vision
from .experts import grouped_product, grouped_product_gradients

_STAND_INS: dict[str, Callable[..., Any]] = {
    "transformers.grouped_mm_fallback": grouped_product,
    "transformers.grouped_mm_fallback_backward": grouped_product_gradients,
    "torchvision.roi_align": vision.roi_align,
    "torchvision.deform_conv2d": vision.deform_conv2d,
}


def library_stand_in(function: Any) -> Callable[..., Any] | None:
    """The user's own rule for an operator comes first."""
    if not isinstance(function, (torch_private.OpOverload, torch_private.OpOverloadPacket)):
        return None
    stand_in = _STAND_INS.get(str(function).removesuffix(".default"))
    return None if stand_in and getattr(function, "default", function) in USER_RULES else stand_in
