"""weights.safetensors, written as a stream and read in one piece.

The safetensors package copies every tensor in both directions, so here it only validates.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from exporter._support.nesting import parse_json

from .dtypes import STORED_DTYPES, dtype_named

_NUMPY_NAMES = {code: name for name, code in STORED_DTYPES.items()}
_HEADER_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 24


def write_weights(
    weights: Mapping[str, np.ndarray], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    # The format allows no gaps. With the widest types first, every tensor is aligned all the same.
    names = sorted(weights, key=lambda name: (weights[name].nbytes % _ALIGNMENT > 0, -weights[name].itemsize))
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    offset = 0
    for name in names:
        array = weights[name]
        span = [offset, offset := offset + array.nbytes]
        entries[name] = {"dtype": STORED_DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(_HEADER_LENGTH.size + len(header)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(_HEADER_LENGTH.pack(len(header)) + header)
        for name in names:
            file.writelines(row_major_chunks(weights[name]))


def row_major_chunks(array: np.ndarray) -> Iterator[memoryview]:
    """The array's bytes in order. A strided array is copied a bounded piece at a time."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif (rows := _CHUNK_BYTES // (array.nbytes // len(array))) == 0:
        for row in array:
            yield from row_major_chunks(row)
    else:
        for start in range(0, len(array), rows):
            yield from row_major_chunks(array[start : start + rows])


def own_copy(array: np.ndarray) -> np.ndarray:
    """A copy that is aligned as the file's tensors are, so that a runtime need not copy it again."""
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def load_file(path: Path) -> mmap.mmap:
    """The file's bytes, in aligned memory. A map of the file itself would follow later writes to the file."""
    with path.open("rb") as file:
        memory = mmap.mmap(-1, os.fstat(file.fileno()).st_size, access=mmap.ACCESS_COPY)
        if file.readinto(memory) != len(memory):
            raise ValueError("it was truncated while it was being read")
    return memory


def read_metadata(path: Path) -> dict[str, str]:
    """Raises ValueError for a file that is truncated or is not in the format."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated or not a safetensors file ({error})") from None


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def read_weights(path: Path, mapped: bool = False) -> dict[str, np.ndarray]:
    """Raises ValueError as `read_metadata` does. Of a `mapped` file, only what is used is read."""
    read_metadata(path)
    data = _map_file(path) if mapped else load_file(path)
    start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data)[0]
    entries = parse_json(data[_HEADER_LENGTH.size : start])
    entries.pop(_METADATA, None)
    weights = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _NUMPY_NAMES:
            raise ValueError(f"{name!r} has the unknown dtype {entry['dtype']}")
        dtype = dtype_named(_NUMPY_NAMES[entry["dtype"]])
        weights[name] = np.ndarray(entry["shape"], dtype, data, start + entry["data_offsets"][0])
    return weights
