"""Finds a tensor that is written to and shares memory with another, without comparing all the pairs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Region:
    """Where the elements of a strided tensor lie. The address and the strides are in bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    device: str = "cpu"

    @classmethod
    def of(cls, array: np.ndarray) -> Region:
        return cls(array.ctypes.data, array.shape, array.strides, array.itemsize)

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and that after the last."""
        start, end = self.address, self.address + self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end

    @property
    def repeats_elements(self) -> bool:
        """Whether an axis is broadcast, so that several elements are one in memory."""
        axes = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(size > 1 and not stride for size, stride in axes)


def find_overlap(regions: Mapping[str, Region], written: Collection[str]) -> tuple[str, str] | None:
    """The name of a written region and that of another with a byte in common, if there are two such."""
    for cluster, start, end in _clusters(regions):
        may_overlap = len(cluster) > 1 and any(name in written for name in cluster)
        if may_overlap and (pair := _overlap_in(cluster, written, start, end)):
            return pair
    return None


def _clusters(regions: Mapping[str, Region]) -> Iterator[tuple[dict[str, Region], int, int]]:
    """Groups of regions whose bounds overlap, each in the given order and with the group's bounds."""
    spans = sorted(
        (region.device, *region.bounds, position, name)
        for position, (name, region) in enumerate(regions.items())
        if 0 not in region.shape
    )
    first = 0
    while first < len(spans):
        device, start, end, *_ = spans[first]
        last = first + 1
        while last < len(spans) and spans[last][0] == device and spans[last][1] < end:
            end, last = max(end, spans[last][2]), last + 1
        members = sorted(span[3:] for span in spans[first:last])
        yield {name: regions[name] for _, name in members}, start, end
        first = last


def _overlap_in(
    cluster: Mapping[str, Region], written: Collection[str], start: int, end: int
) -> tuple[str, str] | None:
    """Views can interleave, as a matrix's columns do, so each marks its elements on a map of the memory."""
    steps = ((region.address - start, region.itemsize, *region.strides) for region in cluster.values())
    unit = math.gcd(*(math.gcd(*sizes) for sizes in steps))
    marks = np.zeros((end - start) // unit, bool)
    views = {
        name: np.ndarray(
            (*region.shape, region.itemsize // unit), bool, marks, (region.address - start) // unit,
            (*(stride // unit for stride in region.strides), 1),
        )
        for name, region in cluster.items()
    }  # fmt: skip
    for name in sorted(views, key=lambda name: name in written):
        if name in written and views[name].any():
            marks[:] = False
            views[name][...] = True
            other = next(other for other in views if other != name and views[other].any())
            first, second = (each for each in views if each in (name, other))
            return (first, second) if first in written else (second, first)
        views[name][...] = True
    return None
