"""The values that a program keeps of the model's tensors."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.artifact.weights import row_major_chunks
from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.frontend.capture import Slot
from exporter.frontend.tensors import to_array

# Parameters past this total are shared with the model, so that exporting a large one takes little memory.
_LARGEST_COPY_BYTES = 128 << 20


class _Shared:
    """A weight in the model's own memory, and how it was at export."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()  # Keeps this storage when the parameter is given another.
        self.array = to_array(tensor)
        self._address, self._version = self._tensor.data_ptr(), torch_private.version_of(self._tensor)
        self._checksum = _checksum(self.array)

    def has_changed(self, read: bool) -> bool:
        # `share_memory_` moves a storage, and frees the memory that the array is in.
        if self._tensor.data_ptr() != self._address:
            return True
        # PyTorch does not count a write through `.data`, NumPy or a mapped file.
        may_differ = read or torch_private.version_of(self._tensor) != self._version
        return may_differ and _checksum(self.array) != self._checksum


def _checksum(array: np.ndarray) -> int:
    in_memory_order, checksum = array.transpose(np.argsort(array.strides)[::-1]), 0
    for chunk in row_major_chunks(in_memory_order):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


class Weights:
    """A snapshot. Tensors on the `meta` device have no values, and are left out."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.shared: dict[str, _Shared] = {}
        owned = [
            (slot, slot.value) for slot in slots if slot.role not in CALLER_ROLES and slot.value is not None
        ]
        real = [(slot, tensor) for slot, tensor in owned if not torch_private.lacks_data(tensor)]
        room = _LARGEST_COPY_BYTES
        # Buffers come first, since an eager call may update them, and then the smallest.
        for slot, tensor in sorted(real, key=lambda pair: (pair[0].role != Role.BUFFER, pair[1].nbytes)):
            room -= tensor.nbytes
            if room >= 0 or slot.role == Role.BUFFER:
                self.arrays[slot.name] = np.array(to_array(tensor), order="C")
            else:
                self.shared[slot.name] = _Shared(tensor)
                self.arrays[slot.name] = self.shared[slot.name].array
        self.complete = len(real) == len(owned)

    def require_unchanged(self, *, read: bool = True) -> None:
        """Without `read` this takes no time, but finds only the changes that PyTorch counts."""
        for name, weight in self.shared.items():
            if weight.has_changed(read):
                raise UsageError(
                    f"{name} was changed in place after the export. A large model shares its weights "
                    "with the program, so save or compile the program before changing them, or export again."
                )
