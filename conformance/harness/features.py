"""What a module exercises of its format: operators, with their dtypes and attributes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from exporter.artifact.contents import Artifact
from exporter.artifact.entries import EntriesArtifact
from exporter.modules import Operation, operations
from exporter.targets import TARGET_NAMES

Features = Mapping[str, tuple[str, ...]]
_LONGEST_WORD = 32


def features_of(artifact: Artifact | EntriesArtifact) -> Features:
    """For each operator its dtypes, such as "int8", and its attributes, such as "mode=wrap" or "group>1"."""
    if isinstance(artifact, EntriesArtifact):
        return joined(features_of(artifact.entry(name)) for name in artifact.manifest.entries)
    manifest = artifact.manifest
    if manifest.target not in TARGET_NAMES:
        return {}
    listed = operations(manifest.module, artifact.read(manifest.module))
    return joined({operation.name: _features(operation)} for operation in listed)


def joined(parts: Iterable[Features]) -> Features:
    found: dict[str, set[str]] = {}
    for part in parts:
        for name, features in part.items():
            found.setdefault(name, set()).update(features)
    return {name: tuple(sorted(found[name])) for name in sorted(found)}


def _features(operation: Operation) -> tuple[str, ...]:
    return (*([operation.data.dtype] if operation.data else []), *attribute_classes(operation))


def attribute_classes(operation: Operation) -> list[str]:
    return [f"{name}{_class_of(value)}" for name, value in operation.attributes.items() if name != "body"]


def _class_of(value: object) -> str:
    """Words are kept. Numbers, and lists of them, are only told apart as negative, 0, 1 or greater."""
    numbers: list[Any] = value if isinstance(value, list) else [value]
    if numbers and all(isinstance(number, int) for number in numbers):
        return "<0" if min(numbers) < 0 else ">1" if max(numbers) > 1 else f"={int(max(numbers))}"
    is_word = isinstance(value, str) and value.isidentifier() and len(value) <= _LONGEST_WORD
    return f"={value}" if is_word else "=..."
