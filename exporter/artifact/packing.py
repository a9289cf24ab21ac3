"""Tensors that are stored in fewer bits than the model has for them: packed, or as quantised levels."""

from __future__ import annotations

import numpy as np

from exporter.errors import DoesNotFit

from .dtypes import dtype_named
from .manifest import TensorSpec

_RANGES = {"int4": (-8, 7), "uint4": (0, 15)}


def pack_nibbles(array: np.ndarray) -> np.ndarray:
    """Two elements of the last axis in each byte, the first in the low half."""
    bits = array.view(np.uint8) & 15
    return bits[..., ::2] | (bits[..., 1::2] << 4)


def needs_encoding(spec: TensorSpec, array: np.ndarray) -> bool:
    """Whether the array is as the model has it, where the entry function takes another form."""
    if not (spec.packed or spec.quantization) or array.dtype.name != spec.model_dtype:
        return False
    return spec.packed not in _RANGES or array.shape[-1:] == (2 * spec.static_shape[-1],)


def encoded(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """An array of the model's dtype and shape as the entry function takes it."""
    if levels := spec.quantization:
        scaled = np.rint(array * (1 / np.float32(levels.scale))) + levels.zero_point
        return np.where(scaled > levels.low, np.minimum(scaled, levels.high), levels.low).astype(
            spec.numpy_dtype
        )
    if spec.packed not in _RANGES:
        return array.view(np.uint8)
    low, high = _RANGES[spec.packed]
    if array.size and not low <= array.min() <= array.max() <= high:
        raise DoesNotFit(f"{spec.name} is stored as {spec.packed}, which holds only {low} to {high}")
    return pack_nibbles(array)


def decoded(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    if levels := spec.quantization:
        return np.asarray((array.astype(np.float32) - levels.zero_point) * np.float32(levels.scale))
    if spec.packed not in _RANGES:
        return array.astype(np.uint8, copy=False).view(dtype_named(spec.model_dtype))
    halves = np.stack([array << 4, array], -1).reshape(*array.shape[:-1], -1)
    return halves.view(spec.model_dtype) >> 4
