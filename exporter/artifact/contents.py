"""An artifact in memory."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from exporter.errors import ArtifactError

from .manifest import Manifest, TensorSpec
from .weights import row_major_chunks

# The bytes of a file: as they are, on disk, made on demand, or as buffers that follow one another.
Content: TypeAlias = bytes | Path | Callable[[], bytes] | list[Any]
Described = TypeVar("Described")


def read_content(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, Path):
        return content.read_bytes()
    return content() if callable(content) else b"".join(buffers_of(content))


def buffers_of(parts: list[Any]) -> Iterator[Any]:
    """An array among the parts stands for its bytes in row-major order."""
    for part in parts:
        yield from row_major_chunks(part) if isinstance(part, np.ndarray) else [part]


class Origin(enum.StrEnum):
    """Where the values of an artifact's weights come from."""

    EXPORT = "export"
    TRAINING = "training"
    # A file that export-mlir 0.1.0 or another program wrote does not say.
    UNKNOWN = "unknown"


@dataclass(eq=False)
class Contents(abc.ABC, Generic[Described]):
    """`files` are the target's own; `weights` has every entry argument that is not the caller's."""

    manifest: Described
    files: Mapping[str, Content]
    weights: Mapping[str, np.ndarray]
    origin: Origin = Origin.EXPORT

    def read(self, name: str) -> bytes:
        return read_content(self.files[name])

    @property
    @abc.abstractmethod
    def stored_specs(self) -> tuple[TensorSpec, ...]:
        """The weights that belong in weights.safetensors."""

    @property
    def missing_weights(self) -> list[str]:
        """The entry arguments that have no value, because the model was on the `meta` device."""
        return [spec.name for spec in self.stored_specs if spec.name not in self.weights]

    def require_weights(self) -> None:
        if missing := self.missing_weights:
            others = f" and {len(missing) - 1} more" * (len(missing) > 1)
            raise ArtifactError(
                "this program cannot run: it was exported without weights, from the meta device "
                f"(no value for {missing[0]}{others}). Export it again with real weights."
            )


@dataclass(eq=False)
class Artifact(Contents[Manifest]):
    """One entry function."""

    @property
    def stored_specs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.signature.weights
