"""A caller's side of sizes that depend on data: padding cotangents, and cutting and checking results."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exporter.errors import RuntimeFailure, UsageError

from . import sizes as expressions
from .manifest import Manifest, Role, TensorSpec
from .storage import in_model_shape, to_stored


def stored_shape(spec: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    """An axis of unknown size is empty, which in a cotangent stands for ones."""
    known = sizes.keys()
    return [
        expressions.evaluate(it, sizes) if expressions.symbols_in(it) <= known else 0 for it in spec.shape
    ]


def ones(spec: TensorSpec, sizes: Mapping[str, int]) -> np.ndarray:
    """The cotangent that stands for one that is left out."""
    array = np.ones(stored_shape(spec, sizes), spec.numpy_dtype)
    if "complex" in (spec.logical_dtype or ""):
        array.reshape(-1)[1::2] = 0
    return array


def check_and_pad(
    manifest: Manifest, given: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The caller's arrays as they are stored, with ones for absent cotangents, and each symbol's value."""
    given = {spec.name: to_stored(spec, given[spec.name]) for spec in manifest.inputs if spec.name in given}
    cotangents = {spec.name: spec for spec in manifest.inputs if spec.role == Role.COTANGENT}
    padded = [name for name in given if name in cotangents and cotangents[name].logical_shape is not None]
    sizes = expressions.check_call(manifest, {name: it for name, it in given.items() if name not in padded})
    arrays = {**given, **{name: pad(cotangents[name], given[name], sizes) for name in padded}}
    return arrays | {name: ones(spec, sizes) for name, spec in cotangents.items() if name not in given}, sizes


def pad(spec: TensorSpec, array: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    """An array of the real shape, as it is stored."""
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
    manifest: Manifest,
    results: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    given: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """The results at their real shapes. Raises unless the program is valid for the sizes that it found."""
    results = {it.name: in_model_shape(it, results[it.name]) for it in manifest.outputs if it.name in results}
    found = {it.of or "": int(results[it.name]) for it in manifest.outputs if it.role == Role.SIZE}
    sizes = {**sizes, **found}
    for guard in manifest.guards if found else ():
        expressions.check_guard(guard, sizes, " (the size depends on the data in the inputs)")
    cut = dict(results)
    for spec in manifest.outputs:
        if spec.logical_shape is not None and spec.name in results:
            shape = [expressions.evaluate(size, sizes) for size in spec.logical_shape]
            cut[spec.name] = results[spec.name][tuple(slice(max(size, 0)) for size in shape)]
            if list(cut[spec.name].shape) != shape:
                raise RuntimeFailure(
                    f"the runtime gave {spec.name} the shape {shape}, which is past its bound"
                )
    for spec in manifest.inputs:
        if spec.role == Role.COTANGENT and spec.name in given and spec.of in cut:
            shapes = [list(it.shape) for it in (given[spec.name], cut[spec.of])]
            if shapes[0] != shapes[1]:
                raise UsageError(f"{spec.name} has shape {shapes[0]}, but {spec.of} has shape {shapes[1]}")
    return cut
