"""Converts between a model's tensor and its stored form, where a target lacks its dtype or shape."""

from __future__ import annotations

import math

import numpy as np

from exporter.errors import DoesNotFit, UsageError

from . import packing
from .dtypes import COMPLEX_DTYPES, dtype_named
from .manifest import TensorSpec


def converted(spec: TensorSpec, array: np.ndarray, problem: str) -> np.ndarray:
    """The array in the stored dtype. Floats may be rounded; any other change of a value is refused."""
    with np.errstate(all="ignore"):
        result = array.astype(spec.numpy_dtype, order="C")
        if "float" in array.dtype.name and "float" in spec.dtype:
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    if not kept.all():
        raise DoesNotFit(f"{problem}, which cannot hold its value {array[~kept].flat[0]}")
    return result


def to_stored(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    if packing.needs_encoding(spec, array):
        array = packing.encoded(spec, array).astype(spec.numpy_dtype, copy=False)
    if spec.logical_dtype and array.dtype != spec.numpy_dtype and array.dtype == _model_dtype(spec):
        array = converted(spec, array, f"{spec.name} is {spec.logical_dtype}, but is stored as {spec.dtype}")
    if spec.reshaped_from is None:
        return array
    if array.shape != spec.reshaped_from:
        expected = list(spec.reshaped_from)
        raise UsageError(f"{spec.name} has shape {list(array.shape)}, but the program takes {expected}")
    shape = spec.static_shape
    return array.reshape(shape) if array.size == math.prod(shape) else np.zeros(shape, array.dtype)


def in_model_shape(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """Packed elements and levels also get the model's dtype, since no plain conversion gives it."""
    if spec.reshaped_from is not None:
        array = array.reshape(-1)[: math.prod(spec.reshaped_from)].reshape(spec.reshaped_from)
    return packing.decoded(spec, array) if spec.packed or spec.quantization else array


def from_stored(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    return in_model_shape(spec, array).astype(_model_dtype(spec), copy=False)


def numpy_dtype_of_model(spec: TensorSpec) -> np.dtype:
    """NumPy has no complex32, so complex64 stands for it."""
    return dtype_named("complex64" if spec.model_dtype == "complex32" else spec.model_dtype)


def from_numpy(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """An array of the model's dtype, with complex numbers as pairs."""
    if not spec.is_complex:
        return array
    pairs = np.stack([array.real, array.imag], axis=-1)
    return converted(spec, pairs, f"{spec.name} is complex32") if spec.model_dtype == "complex32" else pairs


def to_numpy(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """An array of the stored dtype, in the model's dtype. Pairs become complex numbers."""
    dtype = numpy_dtype_of_model(spec)
    if not spec.is_complex:
        return array.astype(dtype, copy=False)
    return np.ascontiguousarray(array, COMPLEX_DTYPES[dtype.name]).view(dtype)[..., 0]


def _model_dtype(spec: TensorSpec) -> np.dtype:
    """For a complex tensor, the dtype of its real and imaginary parts."""
    return dtype_named(COMPLEX_DTYPES.get(spec.model_dtype, spec.model_dtype))
