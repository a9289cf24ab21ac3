"""Traces a model that lives on an accelerator as the same portable operators as one on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from exporter.frontend import torch_private


def stand_in_device(tensor: torch.Tensor) -> torch.device:
    """The device decides which autocast applies. A meta tensor stands for one on the CPU."""
    return torch.device("cpu") if tensor.is_meta else tensor.device


def has_autograd(device: torch.device) -> bool:
    """Even on fake CUDA tensors, autograd needs a GPU. Without one, it may abort the process."""
    return device.type != "cuda" or torch.cuda.is_available()


def accelerator_of(tensors: Iterable[torch.Tensor]) -> str | None:
    return next((kind for tensor in tensors if (kind := stand_in_device(tensor).type) != "cpu"), None)


@contextlib.contextmanager
def without_autocast(accelerator: str | None) -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast(accelerator or "cpu", enabled=False):
        yield


@contextlib.contextmanager
def tracing_on(accelerator: str | None) -> Iterator[None]:
    if accelerator is None:
        yield
        return
    with (
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        torch.autograd.set_multithreading_enabled(False),  # A trace's state belongs to its thread.
        torch_private.mixing_devices(accelerator),  # The exporter's own helper tensors are on the CPU.
    ):
        yield
