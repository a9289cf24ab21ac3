""".npz files of tensors. Nothing is unpickled.

The format has no bfloat16, so that travels as its uint16 bits. A comment on the zip member, which NumPy
ignores, tells those bits from uint16 numbers.
"""

from __future__ import annotations

import contextlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from .dtypes import dtype_named

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError, MemoryError)
_BITS_COMMENT = b"bfloat16"


def write_npz(path: str | os.PathLike[str] | IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes names as keywords, so it cannot store a tensor called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            entry, stored = zipfile.ZipInfo(f"{name}.npy"), array
            if array.dtype.name == "bfloat16":
                entry.comment, stored = _BITS_COMMENT, array.view(np.uint16)
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(stored, order="C"), allow_pickle=False)


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Bits without the comment stay uint16; see `typed`. Raises OSError, or ValueError with the reason."""
    arrays = {}
    with _damage_as_value_error(), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise ValueError(f"its member {name!r} is not a NumPy array")
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            is_bits = archive.getinfo(name).comment == _BITS_COMMENT
            arrays[name.removesuffix(".npy")] = typed(array, "bfloat16") if is_bits else array
    return arrays


def read_npy(path: str | os.PathLike[str]) -> np.ndarray:
    with _damage_as_value_error(), open(path, "rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _damage_as_value_error() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None


def in_native_order(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def typed(array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in native byte order, with its bits read as bfloat16 if that is the manifest's `dtype`."""
    array = in_native_order(array)
    # np.savez stores an ml_dtypes.bfloat16 array as two opaque bytes.
    if dtype == "bfloat16" and array.dtype in (np.dtype(np.uint16), np.dtype("V2")):
        return array.view(dtype_named(dtype))
    return array
