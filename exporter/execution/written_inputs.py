"""The caller's tensors that the model writes to, or replaces in their containers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from exporter._support.overlap import find_overlap
from exporter.artifact.manifest import Signature
from exporter.artifact.trees import Leaf
from exporter.errors import UsageError

from .libraries import library_of


class WrittenInputs:
    """Refuses, before the call, whatever would stop `write` halfway. False if there is nothing to write."""

    def __init__(self, signature: Signature, leaves: Sequence[Leaf]) -> None:
        self._updates = signature.updates
        self._written = [leaf for leaf in leaves if leaf.name in self._updates]
        for leaf in self._written:
            self._require_writable(leaf)
        if in_place := {leaf.name for leaf in self._written if not self._updates[leaf.name].rebinds}:
            regions = {leaf.name: library_of(leaf.tensor).region_of(leaf.tensor) for leaf in leaves}
            if pair := find_overlap(regions, in_place):
                raise UsageError(f"the model writes to {pair[0]}, so it must not share memory with {pair[1]}")

    def __bool__(self) -> bool:
        return bool(self._written)

    def write(self, results: Mapping[str, np.ndarray]) -> None:
        updates = ((leaf, self._updates[leaf.name]) for leaf in self._written)
        values = [library_of(leaf.tensor).from_session(spec, results[spec.name]) for leaf, spec in updates]
        for leaf, value in zip(self._written, values, strict=True):
            if replace := self._replacer(leaf):
                replace(value)
            else:
                library_of(leaf.tensor).copy_into(leaf.tensor, value)

    def _replacer(self, leaf: Leaf) -> Callable[[object], None] | None:
        return leaf.replace if self._updates[leaf.name].rebinds else None

    def _require_writable(self, leaf: Leaf) -> None:
        library = library_of(leaf.tensor)
        if replace := self._replacer(leaf):
            try:
                replace(leaf.tensor)
            except (TypeError, AttributeError):
                raise UsageError(
                    f"the model replaces {leaf.name}, so its container must be mutable"
                ) from None
        elif not library.is_writable(leaf.tensor):
            raise UsageError(f"the model writes to {leaf.name}, so it must be a writable array")
        elif library.region_of(leaf.tensor).repeats_elements:
            raise UsageError(f"the model writes to {leaf.name}, so it must not be expanded or broadcast")
