"""A case's artifact and arrays as file contents, which travel in a result's reproducer."""

from __future__ import annotations

import io
from collections.abc import Mapping

import numpy as np

from exporter.artifact.contents import Artifact
from exporter.artifact.folder import own_files
from exporter.artifact.npz import write_npz


def artifact_files(artifact: Artifact) -> dict[str, bytes]:
    return {f"artifact/{path.name}": path.read_bytes() for path in own_files(artifact)}


def named_npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    write_npz(buffer, arrays)
    return buffer.getvalue()
