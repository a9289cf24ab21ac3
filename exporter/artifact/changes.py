"""A checkpoint of only the weights that training changes, which fits one set of the others."""

from __future__ import annotations

import os
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from exporter._support.disk import writing
from exporter.errors import ArtifactError

from .staging import replace_one, staging_in
from .weights import read_metadata, read_weights, row_major_chunks, write_weights

_REST = "export_mlir.other_weights"


def _checksum_of_rest(weights: Mapping[str, np.ndarray], changed: Collection[str]) -> str:
    checksum = 0
    for name in sorted(weights.keys() - changed):
        checksum = zlib.crc32(name.encode(), checksum)
        for chunk in row_major_chunks(weights[name]):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _recorded_rest(path: Path) -> str | None:
    try:
        return read_metadata(path).get(_REST)
    except (OSError, ValueError):
        return None


def write_changes(
    weights: Mapping[str, np.ndarray], changed: Collection[str], file: str | os.PathLike[str]
) -> None:
    """Whole or not at all. Only an earlier file of this kind is replaced."""
    path = Path(file)
    if os.path.lexists(path) and _recorded_rest(path) is None:
        raise ArtifactError(
            f"{path} is not a file of changes, and will not be overwritten. Choose another name."
        )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging_in(path.parent, path.name) as staging:
            own = {name: array for name, array in weights.items() if name in changed}
            write_weights(own, staging / path.name, {_REST: _checksum_of_rest(weights, changed)})
            replace_one(path.parent, staging, path.name)


def read_changes(weights: Mapping[str, np.ndarray], file: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Raises unless the file was saved from the same program, with these same other weights."""
    if (rest := _recorded_rest(path := Path(file))) is None:
        raise ArtifactError(
            f"{path} {'is not a whole file from save_changes' if path.exists() else 'does not exist'}"
        )
    changes = read_weights(path)
    for name, array in changes.items():
        if name not in weights or (array.dtype, array.shape) != (weights[name].dtype, weights[name].shape):
            raise ArtifactError(
                f"{path} holds {name} as {array.dtype}{list(array.shape)}, which this step lacks"
            )
    if rest != _checksum_of_rest(weights, changes):
        raise ArtifactError(f"{path} was saved from a step with other frozen weights, or with other state")
    return changes
