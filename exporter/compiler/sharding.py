"""Decides how each argument and result is split over the mesh. XLA does the rest."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import random
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from exporter.artifact.manifest import CALLER_ROLES, Manifest, Role, TensorSpec
from exporter.artifact.mesh import Sharding, describe_mesh, sharding_problem
from exporter.errors import UsageError

_CACHE = re.compile(r"\.(keys|values)$")  # transformers' cache: [batch, heads, positions, width].


def sharded(manifest: Manifest, mesh: Mapping[str, int], wish: Any, styles: Mapping[str, str]) -> Manifest:
    """`wish` is a plan's name, or patterns. `styles` is the model's own tensor-parallel plan, by weight."""
    own = _by_patterns(wish) if isinstance(wish, Mapping) else getattr(_Plans(manifest, mesh, styles), wish)
    inputs = {spec.name: spec for spec in manifest.inputs}
    parameters = {name for name, spec in inputs.items() if spec.role is Role.PARAMETER}

    def chosen(spec: TensorSpec) -> Sharding:
        if spec.role in (Role.GRADIENT, Role.UPDATE) and spec.of in inputs:
            # An update takes its argument's place in the next call.
            return chosen(inputs[spec.of]) if len(spec.shape) == len(inputs[spec.of].shape) else ()
        owner = _parameter_in(spec.name, parameters) if spec.role is Role.STATE else None
        if owner and inputs[owner].shape == spec.shape:
            return chosen(inputs[owner])
        if spec.role in (Role.SIZE, Role.CHECK) or (spec.role is Role.STATE and isinstance(wish, str)):
            return ()
        found = () if spec.role is Role.STATE and spec.name not in wish else own(spec)
        if found and (problem := sharding_problem(spec.name, spec.shape, found, mesh)):
            raise UsageError(problem)
        return found if any(found) else ()

    def placed(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(dataclasses.replace(spec, sharding=chosen(spec)) for spec in specs)

    return dataclasses.replace(
        manifest, inputs=placed(manifest.inputs), outputs=placed(manifest.outputs), mesh=dict(mesh)
    )


def require_matches(wish: Any, manifests: Iterable[Manifest]) -> None:
    names = [name for each in manifests for spec in (*each.inputs, *each.outputs) for name in _names(spec)]
    for pattern in wish if isinstance(wish, Mapping) else ():
        if not any(_matches(name, pattern) for name in names):
            some = ", ".join(list(dict.fromkeys(names))[:6])
            raise UsageError(
                f"the sharding's pattern {pattern!r} matches no tensor; names are such as {some}"
            )


def _names(spec: TensorSpec) -> tuple[str, ...]:
    return spec.name, *spec.aliases


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _parameter_in(state: str, parameters: Collection[str]) -> str | None:
    """An optimizer's state has its parameter's name behind a prefix, and perhaps before a key."""
    rest = state.partition(".")[2]
    return next((name for name in (rest, rest.rpartition(".")[0]) if name in parameters), None)


def _by_patterns(patterns: Mapping[str, Sequence[Any]]) -> Callable[[TensorSpec], Sharding]:
    def first(spec: TensorSpec) -> Sharding:
        for pattern, axes in patterns.items():
            if any(_matches(name, pattern) for name in _names(spec)):
                return tuple((each,) if isinstance(each, str) else tuple(each or ()) for each in axes)
        return ()

    return first


def _along(spec: TensorSpec, axes: Mapping[int, Sequence[str]]) -> Sharding:
    return tuple(tuple(axes.get(place, ())) for place in range(len(spec.shape)))


class _Plans:
    """Each public method is a plan."""

    def __init__(self, manifest: Manifest, mesh: Mapping[str, int], styles: Mapping[str, str]) -> None:
        self._mesh, self._styles = mesh, styles
        self._batch = next((spec.shape[0] for spec in manifest.signature.caller_inputs if spec.shape), None)

    def _divides(self, axes: Iterable[str], size: object) -> bool:
        return isinstance(size, int) and size % math.prod(self._mesh[axis] for axis in axes) == 0

    def _rows(self, spec: TensorSpec, axes: Sequence[str]) -> dict[int, Sequence[str]]:
        is_data = spec.role in (*CALLER_ROLES, Role.OUTPUT) or _CACHE.search(spec.name)
        return {0: axes} if is_data and spec.shape[:1] == (self._batch,) else {}

    def data(self, spec: TensorSpec) -> Sharding:
        return _along(spec, self._rows(spec, ["data"] if "data" in self._mesh else [*self._mesh]))

    def fsdp(self, spec: TensorSpec) -> Sharding:
        every = [*self._mesh]
        if spec.role is not Role.PARAMETER:
            return (
                _along(spec, self._rows(spec, every))
                if self._divides(every, self._batch)
                else self.data(spec)
            )
        fitting = [place for place, size in enumerate(spec.shape) if self._divides(every, size)]
        return _along(spec, {max(fitting, key=spec.static_shape.__getitem__): every} if fitting else {})

    def tensor(self, spec: TensorSpec) -> Sharding:
        if not self._styles:
            raise UsageError('sharding="tensor" needs a transformers model that has a tensor-parallel plan')
        split = "model" if "model" in self._mesh else [*self._mesh][-1]
        axes, rank = self._rows(spec, [axis for axis in self._mesh if axis != split]), len(spec.shape)
        style = self._styles.get(spec.name, "")
        if rank == 4 and _CACHE.search(spec.name) and self._divides([split], spec.shape[1]):
            axes[1] = [split]
        elif rank and style.startswith("embedding"):
            axes[0 if "rowwise" in style else rank - 1] = [split]
        elif rank and "colwise" in style:
            axes[max(rank - 2, 0)] = [split]
        elif rank > 1 and "rowwise" in style:
            axes[rank - 1] = [split]
        return _along(spec, axes)

    def random(self, spec: TensorSpec) -> Sharding:
        """The same for the same name, shape and mesh, so that a failure can be repeated."""
        draws, axes = (
            random.Random(f"{spec.name}{spec.shape}{describe_mesh(self._mesh)}"),
            dict[int, list[str]](),
        )
        for axis in draws.sample([*self._mesh], len(self._mesh)):
            fitting = [
                at for at, n in enumerate(spec.shape) if n and self._divides([*axes.get(at, ()), axis], n)
            ]
            if fitting and draws.random() < 0.8:
                axes.setdefault(draws.choice(fitting), []).append(axis)
        return _along(spec, axes)
