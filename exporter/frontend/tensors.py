"""Between torch tensors and the NumPy arrays that runtimes take."""

from __future__ import annotations

import warnings

import ml_dtypes
import numpy as np
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """An array in the same memory where possible. A complex tensor gains a last axis of size 2."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray, logical_dtype: str | None = None) -> torch.Tensor:
    """The array as a tensor of the model's dtype, in the same memory if the array is writable."""
    array = np.asarray(array)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if logical_dtype is None:
        return tensor
    dtype = getattr(torch, logical_dtype)
    if not dtype.is_complex:
        return tensor.to(dtype)
    with warnings.catch_warnings(action="ignore"):  # complex32 is "experimental".
        return torch.complex(tensor[..., 0], tensor[..., 1]).to(dtype)


def storage_key(tensor: torch.Tensor | None) -> tuple[torch.device, int] | None:
    """Tensors with different keys share no memory. An empty or meta tensor has the key None."""
    if tensor is None or tensor.is_meta or not tensor.numel():
        return None
    return tensor.device, tensor.untyped_storage().data_ptr()


def share_memory(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None or storage_key(one) is None or storage_key(one) != storage_key(other):
        return False
    return one.device.type != "cpu" or np.shares_memory(to_array(one), to_array(other))
