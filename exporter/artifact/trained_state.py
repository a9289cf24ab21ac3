"""Tells a training step's checkpoint from a fresh export, which must not replace one unasked."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .contents import Contents, Origin
from .seed import SEED_NAME
from .weights import read_metadata, read_weights

# The mark is in the weights' own file, so that it is replaced and copied together with them.
_MARK = "export-mlir.origin"
_OPTIMIZER_PREFIX, _RATE_PREFIX, _COUNT_SUFFIX = "optimizer.", "optimizer.lr.", ".step"


def mark_of(artifact: Contents[Any]) -> dict[str, str]:
    """The metadata for the artifact's weights."""
    is_marked = artifact.manifest.kind == "train_step" and artifact.origin is not Origin.UNKNOWN
    return {_MARK: artifact.origin.value} if is_marked else {}


def origin_of(weights_file: Path) -> Origin:
    try:
        return Origin(read_metadata(weights_file).get(_MARK, Origin.UNKNOWN))
    except (OSError, ValueError):
        return Origin.UNKNOWN


def would_lose_training(weights_file: Path, new: Contents[Any]) -> bool:
    """Whether a training step's file holds trained state, and `new` is a fresh export with other values."""
    if new.origin is Origin.TRAINING or (origin := origin_of(weights_file)) is Origin.EXPORT:
        return False
    if new.origin is Origin.UNKNOWN and _shows_training(new.weights):
        return False
    try:
        old = read_weights(weights_file)
    except (FileNotFoundError, ValueError):  # Nothing is left to protect.
        return False
    if origin is Origin.UNKNOWN and _shows_training(old) is False:
        return False
    learned = (name for name in old if name != SEED_NAME and not name.startswith(_RATE_PREFIX))
    return not all(name in new.weights and _is_same(old[name], new.weights[name]) for name in learned)


def _shows_training(weights: Mapping[str, np.ndarray]) -> bool | None:
    """For weights without a mark. None if the optimizer has no state to tell by, as plain SGD has none."""
    state = [name for name in weights if name.startswith(_OPTIMIZER_PREFIX)]
    state = [name for name in state if not name.startswith(_RATE_PREFIX)]
    # Only the counts, where there are any: Adagrad and NAdam begin with other state that is not zero.
    if telling := [name for name in state if name.endswith(_COUNT_SUFFIX)] or state:
        return any(weights[name].any() for name in telling)
    return True if SEED_NAME in weights and weights[SEED_NAME].flat[-1] else None


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    bits = f"u{one.itemsize}"
    return one.dtype == other.dtype and np.array_equal(one.view(bits), other.view(bits))
