"""The arguments of one call, from the user's .npz, .npy and .safetensors files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from exporter.errors import UsageError

from .manifest import CALLER_ROLES, Role, Signature, TensorSpec
from .npz import read_npy, read_npz, typed
from .sizes import describe_shape
from .storage import converted, in_model_shape
from .weights import read_weights


def inputs_from_files(signature: Signature, files: Sequence[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays by manifest name, in the stored dtypes, and a notice for each that had to be converted.

    Each of `files` is `[NAME=]FILE`. Arrays without a name are taken in the manifest's order.
    """
    found, notices = _by_name(signature, files), list[str]()
    specs = [spec for spec in signature.inputs if spec.name in found]
    given = {spec.name: _converted(spec, found[spec.name], notices) for spec in specs}
    if missing := [spec.name for spec in signature.with_role(Role.INPUT) if spec.name not in given]:
        problem = f"no value for {', '.join(missing)}" if files else "--inputs is needed"
        raise UsageError(f"{problem}; {_expected(signature)}")
    return given, notices


def _expected(signature: Signature) -> str:
    specs = signature.with_role(Role.INPUT)
    listing = ", ".join(f"{spec.name}: {spec.dtype}{describe_shape(spec.shape)}" for spec in specs)
    return f"the program takes {listing or 'no inputs'}"


def _by_name(signature: Signature, files: Sequence[str]) -> dict[str, np.ndarray]:
    names = [spec.name for spec in signature.inputs]
    named: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for file in files:
        name, path = ("", file) if os.path.exists(file) or "=" not in file else file.split("=", 1)
        arrays = _read(Path(path).expanduser())
        if name:
            if len(arrays) != 1:
                raise UsageError(f"{path} holds {len(arrays)} arrays, but the input {name} takes one")
            arrays = {name: next(iter(arrays.values()))}
        while (key := f"arr_{len(unnamed)}") in arrays and key not in names:
            unnamed.append(arrays.pop(key))
        for key, array in arrays.items():
            key = f"input.{key}" if f"input.{key}" in names and f"input.{key}" not in arrays else key
            if key == "":
                unnamed.append(array)
            elif key not in names:
                raise UsageError(f"{path} gives {key!r}, which is not an input; {_expected(signature)}")
            elif named.setdefault(key, array) is not array:
                raise UsageError(f"{key} is given twice")
    # A file that was written for a vendor's command has the weights too.
    takes_all = len(unnamed) == len(names)
    free = [
        spec.name
        for spec in signature.inputs
        if spec.name not in named and (takes_all or spec.role in CALLER_ROLES)
    ]
    if len(unnamed) > len(free):
        raise UsageError(f"{len(named) + len(unnamed)} arrays are given, but {_expected(signature)}")
    return named | dict(zip(free, unnamed, strict=False))


def _read(path: Path) -> dict[str, np.ndarray]:
    """The content decides the format. The array of an .npy file has the empty name."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {"": read_npy(path)}
        if start.startswith(b"PK"):
            return read_npz(path)
        if start[8:] == b"{":
            return read_weights(path)
        raise ValueError("it is not an .npz, .npy or .safetensors file" if start else "it is empty")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        advice = "Save plain arrays of numbers, as in numpy.savez(path, x=array)."
        raise UsageError(f"cannot read {path}: {error}. {advice}") from None


def _converted(spec: TensorSpec, array: np.ndarray, notices: list[str]) -> np.ndarray:
    """NumPy's defaults are 64 bits wide, so floats may be rounded. Any other change of a value is refused."""
    array = typed(array, spec.dtype)
    array = in_model_shape(spec, array) if array.shape == spec.shape else array
    if array.dtype.kind == "c" and spec.is_complex:
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype == spec.numpy_dtype:
        return np.asarray(array, order="C")
    problem = f"{spec.name} is {array.dtype}, but the program takes {spec.dtype}"
    if "float" not in array.dtype.name and array.dtype.kind not in "biu":
        raise UsageError(problem)
    result = converted(spec, array, problem)
    if array.dtype.name != spec.logical_dtype:
        notices.append(f"{spec.name} was converted from {array.dtype} to {spec.dtype}")
    return result
