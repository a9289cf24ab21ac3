"""The array libraries that a compiled program can be called with: NumPy and PyTorch.

PyTorch is never imported on a caller's behalf: a caller who has a torch tensor has imported it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from exporter._support.overlap import Region
from exporter.artifact import storage
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.npz import in_native_order
from exporter.errors import UsageError

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor | np.ndarray"


class Library(Protocol):
    """Converts between one library's tensors and the session's arrays."""

    def to_session(self, spec: TensorSpec, tensor: Any) -> np.ndarray:
        """Raises UsageError unless the tensor has the model's dtype."""

    def from_session(self, spec: TensorSpec, array: np.ndarray) -> Tensor:
        """A tensor of the model's dtype, which may share the array's memory."""

    def require_layout(self, spec: TensorSpec, tensor: Any, sizes: Mapping[str, int]) -> None:
        """Raises UsageError if the tensor's own layout would give the model another result."""

    def region_of(self, tensor: Any) -> Region: ...

    def is_writable(self, tensor: Any) -> bool: ...

    def copy_into(self, destination: Any, source: Any) -> None: ...


class _NumPy:
    def to_session(self, spec: TensorSpec, tensor: np.ndarray) -> np.ndarray:
        array, expected = in_native_order(np.asarray(tensor, order="C")), storage.numpy_dtype_of_model(spec)
        if array.dtype != expected:
            raise UsageError(f"{spec.name} is {array.dtype}, but the program takes {expected}")
        return storage.from_numpy(spec, array)

    def from_session(self, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
        return storage.to_numpy(spec, array)

    def require_layout(self, spec: TensorSpec, tensor: np.ndarray, sizes: Mapping[str, int]) -> None:
        """An array stands for its elements alone, as in a file."""

    def region_of(self, tensor: np.ndarray) -> Region:
        # A NumPy scalar has no memory that an array could share.
        return Region.of(tensor if isinstance(tensor, np.ndarray) else np.empty(0))

    def is_writable(self, tensor: np.ndarray) -> bool:
        return isinstance(tensor, np.ndarray) and tensor.flags.writeable

    def copy_into(self, destination: np.ndarray, source: np.ndarray) -> None:
        destination[...] = source


NUMPY: Library = _NumPy()
_NUMPY_TYPES = (np.ndarray, np.generic)


@functools.cache
def torch_library() -> Library:
    from .torch_library import Torch

    return Torch()


def tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (*_NUMPY_TYPES, torch.Tensor) if torch else _NUMPY_TYPES


def is_tensor(value: object) -> bool:
    return isinstance(value, tensor_types())


def default_library() -> Library:
    """For where no tensor of the caller's decides."""
    return torch_library() if sys.modules.get("torch") else NUMPY


def library_of(tensor: Tensor) -> Library:
    return NUMPY if isinstance(tensor, _NUMPY_TYPES) else torch_library()


def common_library(tensors: Iterable[Tensor]) -> Library | None:
    """PyTorch if any of the tensors is PyTorch's. None if there are no tensors."""
    libraries = set(map(library_of, tensors))
    return torch_library() if len(libraries) > 1 else next(iter(libraries), None)


def to_session(spec: TensorSpec, tensor: Tensor) -> np.ndarray:
    if not is_tensor(tensor):
        raise UsageError(f"{spec.name} must be a tensor, not {type(tensor).__name__}")
    return library_of(tensor).to_session(spec, tensor)
