"""The weights of a compiled program, as a mapping."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping

import numpy as np

from exporter.artifact import storage
from exporter.artifact.manifest import TensorSpec
from exporter.artifact.seed import SEED_NAME, seed_words
from exporter.errors import UsageError
from exporter.runtimes.weight_store import WeightStore

from . import libraries
from .libraries import Library, Tensor


class State(MutableMapping[str, Tensor]):
    """The parameters, buffers and optimizer state of a compiled program, by name.

    They live in the runtime, so reading one gives a copy: a NumPy array if the latest call gave NumPy arrays,
    and otherwise a torch tensor. Before the first call it is a torch tensor if torch has been imported.
    An entry can be set to a tensor or an array of its shape and dtype, and a scalar entry to a number.
    Setting `rng.seed` to an integer seeds the random operators. No entry can be added or deleted.
    """

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        weights = store.specs
        self._specs = {spec.name: spec for spec in weights}
        self._specs |= {alias: spec for spec in weights for alias in spec.aliases}
        self._library: Library | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The state as the artifact stores it, without aliases. The arrays are valid until the next call."""
        return self._store.stored()

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, self._library or libraries.default_library())

    def __setitem__(self, name: str, value: Tensor | float) -> None:
        if name not in self:
            raise UsageError(f"the program has no state named {name!r}")
        spec = self._specs[name]
        if isinstance(value, (int, float)):
            value = _from_number(spec, value)
        elif libraries.is_tensor(value) and not value.ndim:
            value = _from_number(spec, value.item())
        self._store.write(spec, libraries.to_session(spec, value))

    def __delitem__(self, name: str) -> None:
        raise UsageError(f"{name!r} cannot be deleted: the program needs all of its state")

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def _read(self, name: str, library: Library) -> Tensor:
        return library.from_session(self._specs[name], self._store.read(self._specs[name]))

    def _follow_call(self, library: Library | None) -> Library:
        """The library of a call's results. A call without tensors keeps that of the call before."""
        self._library = library or self._library
        return self._library or libraries.default_library()


def _from_number(spec: TensorSpec, number: float) -> np.ndarray:
    if spec.name == SEED_NAME:
        return np.array(seed_words(int(number)), np.int64).astype(np.int32)
    try:
        with np.errstate(over="ignore"):
            return np.array(number, storage.numpy_dtype_of_model(spec))
    except (OverflowError, TypeError, ValueError):
        raise UsageError(f"{spec.name} is {spec.model_dtype}, and cannot be set to {number!r}") from None
