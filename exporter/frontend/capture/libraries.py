"""The custom operators of other libraries, in plain PyTorch. They go by name, so nothing is imported."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from exporter._support.attributes import replaced
from exporter.frontend import torch_private
from exporter.frontend.extensions import USER_RULES

from . import vision
from .any_size import attention_at_any_size
from .detection import tracing_detectors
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


@contextlib.contextmanager
def tracing_libraries() -> Iterator[None]:
    """Replaces the functions that no mode of torch gets to see in time."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def with_plain_flags(*args: Any, **kwargs: Any) -> Any:
        """`length > 1 and ...` may leave a symbolic bool, which the argument parser refuses."""
        flags = {key: bool(value) for key, value in kwargs.items() if isinstance(value, torch.SymBool)}
        return attention_at_any_size(*args, **kwargs | flags)

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            replaced(torch.nn.functional, attention.__name__, functools.wraps(attention)(with_plain_flags))
        )
        stack.enter_context(tracing_detectors())
        stack.enter_context(torch_private.custom_sizes_from_zero())
        yield
