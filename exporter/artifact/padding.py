"""A caller's side of sizes that depend on data: padding cotangents, and cutting and checking results."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exporter.errors import RuntimeFailure, UsageError

from .call_checks import check_call, check_guard, check_status
from .manifest import Role, Signature, TensorSpec
from .sizes import evaluate
from .storage import in_model_shape, to_stored


def stored_shape(spec: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    """An axis of unknown size is empty. The entry function reads a cotangent's missing elements as ones."""
    return [size or 0 for size in spec.shape_at(sizes)]


def ones(spec: TensorSpec, sizes: Mapping[str, int]) -> np.ndarray:
    """The value of a cotangent that the caller leaves out."""
    array = np.ones(stored_shape(spec, sizes), spec.numpy_dtype)
    if spec.is_complex:
        array.reshape(-1)[1::2] = 0
    return array


def check_and_pad(
    signature: Signature, given: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The caller's arrays as they are stored, with ones for absent cotangents, and each symbol's value."""
    given = {spec.name: to_stored(spec, given[spec.name]) for spec in signature.inputs if spec.name in given}
    cotangents = {spec.name: spec for spec in signature.caller_inputs if spec.role == Role.COTANGENT}
    padded = [name for name in given if name in cotangents and cotangents[name].logical_shape is not None]
    sizes = check_call(signature, {name: array for name, array in given.items() if name not in padded})
    arrays = {**given, **{name: pad(cotangents[name], given[name], sizes) for name in padded}}
    return arrays | {name: ones(spec, sizes) for name, spec in cotangents.items() if name not in given}, sizes


def pad(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    """Pads an array of the real shape to the stored shape."""
    if spec.logical_shape is None:
        return array
    shape = stored_shape(spec, sizes)
    if array.ndim != len(shape) or any(
        have > bound or (have < bound and real == stored)
        for have, bound, real, stored in zip(array.shape, shape, spec.logical_shape, spec.shape, strict=True)
    ):
        raise UsageError(f"{spec.name} has shape {list(array.shape)}, which does not fit in {shape}")
    return np.pad(array, [(0, bound - have) for have, bound in zip(array.shape, shape, strict=True)])


def cut_results(
    signature: Signature,
    results: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    given: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """The results at their real shapes. Raises if a check, or a guard on a data-dependent size, fails."""
    check_status(signature, results)
    specs = [spec for spec in signature.outputs if spec.name in results]
    cut = {spec.name: in_model_shape(spec, results[spec.name]) for spec in specs}
    found = {spec.of or "": int(cut[spec.name]) for spec in specs if spec.role == Role.SIZE}
    sizes = {**sizes, **found}
    for guard in signature.guards if found else ():
        check_guard(guard, sizes, " (the size depends on the data in the inputs)")
    for spec in specs:
        if spec.logical_shape is not None:
            shape = [evaluate(size, sizes) for size in spec.logical_shape]
            cut[spec.name] = cut[spec.name][tuple(slice(max(size, 0)) for size in shape)]
            if list(cut[spec.name].shape) != shape:
                raise RuntimeFailure(
                    f"the runtime gave {spec.name} the shape {shape}, which is past its bound"
                )
    for spec in signature.caller_inputs:
        if spec.role == Role.COTANGENT and spec.name in given and spec.of in cut:
            shape, expected = list(given[spec.name].shape), list(cut[spec.of].shape)
            if shape != expected:
                raise UsageError(f"{spec.name} has shape {shape}, but {spec.of} has shape {expected}")
    return cut
