"""How a tensor may be split over a mesh of devices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .sizes import Size

# For each of a tensor's axes, the mesh's axes that it is split over. Empty for a replicated tensor.
Sharding = tuple[tuple[str, ...], ...]
MOST_DEVICES = 1 << 14


def describe_mesh(mesh: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.items())


def sharding_problem(name: str, shape: Sequence[Size], sharding: Sharding, mesh: Mapping[str, int]) -> str:
    """Why the tensor cannot be split so. Empty if it can."""
    used = [axis for axes in sharding for axis in axes]
    if unknown := [axis for axis in used if axis not in mesh]:
        return f"{name} is split over {unknown[0]!r}, but the mesh's axes are {', '.join(mesh) or 'none'}"
    if len(sharding) != len(shape):
        return f"{name} has {len(shape)} dimensions, but its sharding has {len(sharding)}"
    if len(set(used)) < len(used):
        return f"{name} is split over the mesh axis {max(used, key=used.count)!r} twice"
    for place, (size, axes) in enumerate(zip(shape, sharding, strict=True)):
        if axes and not isinstance(size, int):
            return f"dimension {place} of {name} is dynamic, and only a fixed one can be split"
        if isinstance(size, int) and size % (parts := math.prod(mesh[axis] for axis in axes)):
            over = describe_mesh({axis: mesh[axis] for axis in axes})
            return f"dimension {place} of {name} is {size}, which {parts} devices ({over}) do not divide"
    return ""
