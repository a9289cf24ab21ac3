"""The arguments of one call, from the user's .npz, .npy and .safetensors files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from exporter.errors import UsageError

from .manifest import CALLER_ROLES, Role, Signature, TensorSpec
from .npz import in_native_order, read_npy, read_npz, typed
from .sizes import describe_shape
from .storage import converted, in_model_shape
from .weights import read_weights

Uint16Meaning = Literal["bits", "numbers"]
# Pixels or counts that are read as bfloat16 bits nearly always give magnitudes outside this range.
_USUAL_MAGNITUDES = (1e-8, 1e8)


class _Given(NamedTuple):
    array: np.ndarray
    # "positional" is an .npz file of arr_0, arr_1, ..., as a vendor's command gets and a corpus stores.
    form: Literal["positional", "npz", "other"]


def inputs_from_files(
    signature: Signature, files: Sequence[str], uint16: Uint16Meaning | None = None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays by manifest name, in the stored dtypes, and a notice for each that had to be converted.

    Each of `files` is `[NAME=]FILE`. Arrays without a name are taken in the manifest's order.
    `uint16` says whether uint16 arrays hold numbers or the bits of bfloat16 numbers.
    """
    found, notices = _by_name(signature, files), list[str]()
    specs = [spec for spec in signature.inputs if spec.name in found]
    given = {
        spec.name: _converted(spec, _numbers(spec, found[spec.name], uint16, notices), notices)
        for spec in specs
    }
    if missing := [spec.name for spec in signature.with_role(Role.INPUT) if spec.name not in given]:
        problem = f"no value for {', '.join(missing)}" if files else "--inputs is needed"
        raise UsageError(f"{problem}; {_expected(signature)}")
    return given, notices


def _expected(signature: Signature) -> str:
    specs = signature.with_role(Role.INPUT)
    listing = ", ".join(f"{spec.name}: {spec.dtype}{describe_shape(spec.shape)}" for spec in specs)
    return f"the program takes {listing or 'no inputs'}"


def _by_name(signature: Signature, files: Sequence[str]) -> dict[str, _Given]:
    names = [spec.name for spec in signature.inputs]
    named: dict[str, _Given] = {}
    unnamed: list[_Given] = []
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


def _read(path: Path) -> dict[str, _Given]:
    """The content decides the format. The array of an .npy file has the empty name."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {"": _Given(read_npy(path), "other")}
        if start.startswith(b"PK"):
            arrays = read_npz(path)
            is_plain = arrays.keys() == {f"arr_{position}" for position in range(len(arrays))}
            return {key: _Given(array, "positional" if is_plain else "npz") for key, array in arrays.items()}
        if start[8:] == b"{":
            return {key: _Given(array, "other") for key, array in read_weights(path).items()}
        raise ValueError("it is not an .npz, .npy or .safetensors file" if start else "it is empty")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        advice = "Save plain arrays of numbers, as in numpy.savez(path, x=array)."
        raise UsageError(f"cannot read {path}: {error}. {advice}") from None


def _numbers(spec: TensorSpec, given: _Given, uint16: Uint16Meaning | None, notices: list[str]) -> np.ndarray:
    """The array, as bfloat16 if it holds bits. Only in an .npz file can uint16 stand for bfloat16 unasked."""
    array, takes_bfloat16 = in_native_order(given.array), "bfloat16" in (spec.dtype, spec.model_dtype)
    if array.dtype != np.uint16:
        return typed(array, "bfloat16") if takes_bfloat16 else array
    if uint16 is None and takes_bfloat16 and given.form != "other" and array.any():
        if given.form == "npz" or spec.dtype != "bfloat16" or not _are_usual_bits(array):
            raise UsageError(
                f"{spec.name} is uint16, which in an .npz file may be numbers or bfloat16 bits. "
                "Say which, with --uint16 numbers or --uint16 bits"
            )
        notices.append(
            f"{spec.name} is uint16 in a file of arr_0, arr_1, ..., so it was read as bfloat16 bits. "
            "If it holds numbers, pass --uint16 numbers"
        )
        uint16 = "bits"
    return typed(array, "bfloat16") if uint16 == "bits" and "float" in spec.dtype else array


def _are_usual_bits(array: np.ndarray) -> bool:
    magnitudes = np.abs(typed(array, "bfloat16").astype(np.float32))
    low, high = _USUAL_MAGNITUDES
    return bool(((magnitudes == 0) | ((low <= magnitudes) & (magnitudes <= high))).all())


def _converted(spec: TensorSpec, array: np.ndarray, notices: list[str]) -> np.ndarray:
    """NumPy's defaults are 64 bits wide, so floats may be rounded. Any other change of a value is refused."""
    array = (
        in_model_shape(spec, array) if array.shape == spec.shape and spec.reshaped_from is not None else array
    )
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
