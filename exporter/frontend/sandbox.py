"""Runs the user's model on copies of its tensors, in any precision, and restores all that the run changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from .snapshot import Snapshot
from .torch_private import lacks_data
from .wrappers import is_wrapper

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


@contextlib.contextmanager
def sandbox(*roots: object, wide: bool = False) -> Iterator[Copier]:
    """Inside, every tensor that the roots reach holds a copy of its data, in float64 if `wide`.

    The tensors keep their identity, so weight tying, closures and hooks work as they do outside.
    """
    copy = Copier(wide)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        snapshot = Snapshot(("", root) for root in roots)
        undo.callback(snapshot.restore)
        for value in snapshot.objects:
            if type(value) is torch.Generator:
                undo.callback(value.set_state, value.get_state())
        # The fused inference path zeroes padded positions, which the model as written does not.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for tensor in snapshot.tensors():
            if not (
                is_wrapper(tensor)
                or lacks_data(tensor)
                or tensor.is_quantized
                or torch.nn.parameter.is_lazy(tensor)
            ):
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
