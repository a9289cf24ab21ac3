"""The values that a program keeps of the model's tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.errors import UsageError
from exporter.frontend import torch_private
from exporter.frontend.capture import Slot
from exporter.frontend.tensors import to_array

# Parameters past this total are shared with the model, so that exporting a large one takes little memory.
_LARGEST_COPY_BYTES = 128 << 20


class Weights:
    """A snapshot. Tensors on the `meta` device have no values, and are left out."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._shared = []
        owned = [
            (slot, slot.value) for slot in slots if slot.role not in CALLER_ROLES and slot.value is not None
        ]
        real = [(slot, tensor) for slot, tensor in owned if not tensor.is_meta]
        room = _LARGEST_COPY_BYTES
        # Buffers come first, since an eager call may update them, and then the smallest.
        for slot, tensor in sorted(real, key=lambda pair: (pair[0].role != Role.BUFFER, pair[1].nbytes)):
            room -= tensor.nbytes
            if room >= 0 or slot.role == Role.BUFFER:
                self.arrays[slot.name] = np.array(to_array(tensor), order="C")
            else:
                self.arrays[slot.name] = to_array(tensor)
                self._shared.append((slot.name, tensor, torch_private.version_of(tensor)))
        self.complete = len(real) == len(owned)

    def require_unchanged(self) -> None:
        for name, tensor, version in self._shared:
            if torch_private.version_of(tensor) != version:
                raise UsageError(
                    f"{name} was changed in place after the export. A large model shares its weights "
                    "with the program, so save the program before changing them, or export again."
                )
