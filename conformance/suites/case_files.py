"""A case's artifact and arrays as file contents, which travel in a result's reproducer."""

from __future__ import annotations

import io
from collections.abc import Mapping

import numpy as np

from exporter.artifact.contents import Artifact
from exporter.artifact.folder import as_folder
from exporter.artifact.npz import write_npz


def artifact_files(artifact: Artifact) -> dict[str, bytes]:
    paths = as_folder(artifact).iterdir()
    return {f"artifact/{path.name}": path.read_bytes() for path in paths if path.is_file()}


def named_npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    write_npz(buffer, arrays)
    return buffer.getvalue()
