"""manifest.json: all that a caller must know about the entry function."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FORMAT_VERSION = 1


class Role(enum.StrEnum):
    """What an argument or a result of the entry function is."""

    INPUT = "input"
    COTANGENT = "cotangent"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    STATE = "state"
    OUTPUT = "output"
    GRADIENT = "gradient"
    UPDATE = "update"
    SIZE = "size"


CALLER_ROLES = (Role.INPUT, Role.COTANGENT)
INPUT_ROLES = (*CALLER_ROLES, Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.STATE)
OUTPUT_ROLES = (Role.OUTPUT, Role.GRADIENT, Role.UPDATE, Role.SIZE)


def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (teaches NumPy these names, and takes most of a second to import)
    return np.dtype(name)


@dataclass(frozen=True)
class TensorSpec:
    """One argument or result of the entry function. Sizes are JSON expressions."""

    name: str
    role: Role
    dtype: str
    shape: tuple[Any, ...]
    # For a gradient or an update, its input. For a cotangent, its output. For a size, its symbol.
    of: str | None = None
    # The user's type, where the stored one differs. A complex tensor gains a last axis of size 2.
    logical_dtype: str | None = None
    # The real shape, where `shape` holds upper bounds. The real elements are at the start of each axis.
    logical_shape: tuple[Any, ...] | None = None
    # The model's shape, where the target has no tensors like it. An empty one travels as a single zero.
    reshaped_from: tuple[int, ...] | None = None
    # For an integer input that is used as an index: the lowest and the highest valid value.
    value_range: tuple[Any, Any] | None = None
    # For an update of an input: it takes the tensor's place in its container, and is not copied into it.
    rebinds: bool = False
    # The other names of a tied parameter or a shared buffer.
    aliases: tuple[str, ...] = ()

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return dtype_named(self.dtype)


@dataclass(frozen=True)
class SymbolSpec:
    """A dynamic size and its range. One that depends on data is known only after the call."""

    name: str
    min: int
    max: int | None
    data_dependent: bool = False
    # Why smaller sizes are refused, where the user did not ask for that.
    note: str | None = None


@dataclass(frozen=True)
class Manifest:
    target: str
    kind: str  # "forward", "gradients" or "train_step"
    module: str  # The file that holds the entry function.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The structure of the call's arguments and of its result, with tensors as names of the specs above.
    arguments: Any
    results: Any
    symbols: tuple[SymbolSpec, ...] = ()
    guards: tuple[Any, ...] = ()
    # For a training step: the optimizer's class, the clipping limits and the autocast dtype.
    training: dict[str, Any] | None = None
    # The half type that the float32 parts are computed in, if one was asked for.
    precision: str | None = None
    # The export options. An artifact of the first release has none.
    options: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # One-line remarks for the user, such as that the model was in training mode.
    notices: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION
