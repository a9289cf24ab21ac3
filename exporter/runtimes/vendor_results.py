"""Checks the results of a vendor's runtime against the manifest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exporter.artifact.manifest import Manifest
from exporter.artifact.npz import typed
from exporter.artifact.sizes import describe_shape
from exporter.errors import RuntimeFailure, WrongShape


def validated(
    runtime: str, manifest: Manifest, arguments: Sequence[np.ndarray], results: object
) -> list[np.ndarray]:
    """The results as arrays, if they have the number, dtypes and shapes that the manifest promises."""
    if not isinstance(results, (list, tuple)):
        raise RuntimeFailure(f"{runtime} returned {type(results).__name__}, not a list of arrays")
    if len(results) != len(manifest.outputs):
        raise RuntimeFailure(
            f"{runtime} returned {len(results)} results, but the manifest lists {len(manifest.outputs)}"
        )
    shapes = {spec.name: argument.shape for spec, argument in zip(manifest.inputs, arguments, strict=True)}
    sizes = manifest.signature.sizes_from(shapes)
    arrays = []
    for index, (spec, result) in enumerate(zip(manifest.outputs, results, strict=True)):
        what = f"result {index} ({spec.name}) of {runtime}"
        try:
            # A copy, because a device's runtime may use the same buffer for its next call.
            array = typed(np.asarray(result).copy(), spec.dtype)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RuntimeFailure(f"{what} is not an array: {error}") from None
        if array.dtype != spec.numpy_dtype:
            raise RuntimeFailure(f"{what} is {array.dtype}, but the manifest says {spec.dtype}")
        if not spec.admits(array.shape, sizes):
            pairs = zip(spec.shape, spec.shape_at(sizes), strict=True)
            shape = [size if value is None else value for size, value in pairs]
            raise WrongShape(
                f"{what} has shape {list(array.shape)}, but the manifest says {describe_shape(shape)}"
            )
        arrays.append(array)
    return arrays
