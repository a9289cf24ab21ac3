"""Runs the user's model on copies of its tensors, in any precision, and restores all that the run changed."""

from __future__ import annotations

import collections
import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from .reach import Reached, Variables, walk

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_SPARE_ELEMENTS = 1 << 18


class Copier:
    """Copies tensors with their strides, and with the memory that they share."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        dtype = WIDER.get(tensor.dtype, tensor.dtype) if self.wide else tensor.dtype
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return tensor.to("cpu", dtype, copy=True)
        storage = tensor.untyped_storage()
        length = storage.nbytes() // tensor.element_size()
        if length > 4 * tensor.numel() + _SPARE_ELEMENTS:  # One batch of a whole data set.
            return tensor.to("cpu", dtype, copy=True)
        key = (storage.data_ptr(), tensor.dtype)
        if key not in self._storages:
            self._storages[key] = tensor.as_strided((length,), (1,), 0).to("cpu", dtype, copy=True)
        return self._storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _reachable_tensors(roots: Iterable[object], undo: contextlib.ExitStack) -> list[torch.Tensor]:
    """The tensors that the roots reach. `undo` gets the steps that restore every container on the way."""
    tensors: list[torch.Tensor] = []

    def enter(step: Reached) -> bool:
        value = step.value
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, Variables):
            undo.callback(value.update, value.copy())
        elif isinstance(value, dict):
            undo.callback(_restore_items, value, list(value.items()))
        elif isinstance(value, list):
            undo.callback(list.__setitem__, value, slice(None), list(value))
        elif isinstance(value, (collections.deque, set)):
            undo.callback(value.update if isinstance(value, set) else value.extend, list(value))
            undo.callback(value.clear)
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        return True

    walk(map(Reached, roots), enter)
    return tensors


def _restore_items(mapping: dict[object, object], items: list[tuple[object, object]]) -> None:
    if len(mapping) != len(items) or any(mapping.get(key, mapping) is not value for key, value in items):
        mapping.clear()
        for key, value in items:
            mapping[key] = value


@contextlib.contextmanager
def sandbox(*roots: object, wide: bool = False) -> Iterator[Copier]:
    """Inside, every tensor that the roots reach holds a copy of its data, in float64 if `wide`.

    The tensors keep their identity, so weight tying, closures and hooks work as they do outside.
    """
    copy = Copier(wide)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # The fused inference path zeroes padded positions, which the model as written does not.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for tensor in _reachable_tensors(roots, undo):
            if not (tensor.is_meta or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)):
                if tensor.is_leaf:
                    undo.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
                undo.callback(_set_data, tensor, tensor.data)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = copy(tensor)
        yield copy


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data
