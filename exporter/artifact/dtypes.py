"""The dtypes that a manifest can name."""

from __future__ import annotations

import numpy as np

# Each with its code in a safetensors file.
STORED_DTYPES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
# Each with the dtype of its real and imaginary parts. A complex tensor is stored as pairs of those.
COMPLEX_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def dtype_named(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (teaches NumPy these names, and is slow to import)
    return np.dtype(name)
