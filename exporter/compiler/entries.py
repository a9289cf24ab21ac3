"""The stages of several entries, and the one artifact that holds them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from exporter import ir
from exporter.artifact.contents import Artifact
from exporter.artifact.entries import EntriesArtifact
from exporter.artifact.generation import GeneratorParts
from exporter.artifact.manifest import CALLER_ROLES, Role, TensorSpec
from exporter.errors import UnsupportedError
from exporter.frontend.capture import Captured
from exporter.frontend.capture.entries import blaming_entry, shared_weights, updated_weights

from .options import ExportOptions
from .sharding import require_matches
from .stages import Stages
from .weights import Weights


class EntriesStages:
    """With `parts`, the entries are a generator's, and their state is a cache that starts as zeros."""

    def __init__(
        self, captures: Mapping[str, Captured], options: ExportOptions, parts: GeneratorParts | None = None
    ) -> None:
        self._sharding = options.sharding
        self._parts, self._shared_files = parts, dict[str, Any]()
        for captured in captures.values():
            captured.notices += parts.notices if parts else ()
        slots = shared_weights(captures)
        self._roles = {slot.name: slot.role for slot in slots}
        self.weights = Weights(slots)
        state = frozenset(updated_weights(captures))
        self.entries = {name: Stages(captured, options, state) for name, captured in captures.items()}
        for stages in self.entries.values():
            stages.weights, stages.shared_files = self.weights, self._shared_files

    @property
    def size_limits(self) -> list[str]:
        return [f"{name}: {limit}" for name, stages in self.entries.items() for limit in stages.size_limits]

    @cached_property
    def artifact(self) -> EntriesArtifact:
        entries = {name: self._entry(name) for name in self.entries}
        require_matches(self._sharding, (entry.manifest for entry in entries.values()))
        artifact = EntriesArtifact.of(entries, self._shared_files)
        merged = {spec.name: spec for spec in artifact.manifest.weights}
        for name, entry in entries.items():
            for spec in entry.manifest.signature.weights:
                if _form(spec) != _form(merged[spec.name]):
                    raise UnsupportedError(
                        f"{name} needs {spec.name} in another form than a later entry does"
                    )
        if self._parts is None:
            return artifact
        weights = artifact.weights
        zeros = [name for name in artifact.manifest.state if name in weights and not weights[name].any()]
        manifest = dataclasses.replace(
            artifact.manifest, kind="generator", generation=self._parts.generation, zeros=tuple(zeros)
        )
        stored = {name: array for name, array in weights.items() if name not in zeros}
        return EntriesArtifact(manifest, {**artifact.files, **self._parts.files}, stored)

    def _entry(self, name: str) -> Artifact:
        stages = self.entries[name]
        with blaming_entry(name):
            artifact = stages.artifact
        manifest, is_cache = artifact.manifest, self._parts is not None
        written_over = _written_over(stages.legal) if is_cache else {}
        manifest = dataclasses.replace(
            manifest,
            inputs=tuple(
                spec if spec.role in CALLER_ROLES else dataclasses.replace(spec, role=self._roles[spec.name])
                for spec in manifest.inputs
            ),
            outputs=tuple(
                dataclasses.replace(
                    spec, in_place=spec.role is Role.UPDATE and written_over.get(at) == spec.of
                )
                for at, spec in enumerate(manifest.outputs)
            ),
            disposable_state=is_cache,
        )
        return dataclasses.replace(artifact, manifest=manifest)


def _form(spec: TensorSpec) -> object:
    return spec.dtype, spec.shape, spec.packed, spec.sharding


def _written_over(graph: ir.Graph) -> dict[int, str]:
    """For each result that is a write into an argument which nothing else reads: that argument's name."""
    uses = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
    return {
        at: node.inputs[0].name
        for at, result in enumerate(graph.outputs)
        if (node := result.node) and node.has(ir.Trait.WRITES) and graph.outputs.count(result) == 1
        if node.inputs[0].node is None and uses[node.inputs[0]] == 1
    }
