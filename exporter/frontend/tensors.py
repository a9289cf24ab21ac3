"""Between torch tensors and the NumPy arrays that runtimes take."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from exporter._support.overlap import Region

from .torch_private import lacks_data

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# PyTorch's bridge to NumPy lacks these dtypes, which cross it as integers of their width.
_AS_BITS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """An array in the same memory where possible. A complex tensor gains a last axis of size 2."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if bits := _AS_BITS.get(name := dtype_name(tensor.dtype)):
        return tensor.view(getattr(torch, bits)).numpy().view(getattr(ml_dtypes, name))
    return tensor.numpy()


def to_tensor(array: np.ndarray, logical_dtype: str | None = None) -> torch.Tensor:
    """The array as a tensor of the model's dtype, in the same memory if the array is writable."""
    array = np.asarray(array)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype.isbuiltin != 1 and (bits := _AS_BITS.get(array.dtype.name)):
        tensor = torch.from_numpy(array.view(bits)).view(getattr(torch, array.dtype.name))
    else:
        tensor = torch.from_numpy(array)
    if logical_dtype is None:
        return tensor
    dtype = getattr(torch, logical_dtype)
    if not dtype.is_complex:
        return tensor.to(dtype)
    with warnings.catch_warnings(action="ignore"):  # complex32 is "experimental".
        return torch.complex(tensor[..., 0], tensor[..., 1]).to(dtype)


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype, is_meta: bool) -> torch.Tensor:
    """Unlike PyTorch's, NumPy's zeros take no memory until they are written to."""
    if is_meta or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="meta" if is_meta else "cpu")
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The tensor, cut or repeated to that shape."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def region_of(tensor: torch.Tensor) -> Region:
    """Where the tensor's elements lie. A meta tensor has none."""
    width = tensor.element_size()
    if lacks_data(tensor):
        return Region(0, (0,), (width,), width)
    strides = [stride * width for stride in tensor.stride()]
    return Region(tensor.data_ptr(), tensor.shape, strides, width, str(tensor.device))
