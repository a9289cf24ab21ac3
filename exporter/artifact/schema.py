"""The JSON Schema of manifest.json, generated from its declaration.

`make docs` writes the published copy.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from .entries import EntriesManifest
from .manifest import FileListing, Manifest
from .sizes import OPERAND_COUNTS, OPERATORS


@dataclass(frozen=True)
class ManifestFile(FileListing, Manifest):
    """Version 1: one entry function."""


@dataclass(frozen=True)
class EntriesManifestFile(FileListing, EntriesManifest):
    """Version 2: several entry functions that share their weights."""


def manifest_schema() -> dict[str, Any]:
    """Describes each key by itself. That the keys agree, as in the symbols that shapes use, is beyond it."""
    files = (ManifestFile, EntriesManifestFile)
    (single, several), definitions = msgspec.json.schema_components(files)
    for file in files:
        definitions[file.__name__]["required"].append("format_version")
    definitions["Tree"] |= {
        "description": "A nested Python value: a tensor, a constant or a container.",
        "anyOf": [{"required": keys} for keys in (["tensor"], ["value"], ["kind", "items"])],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "manifest.json",
        "description": "Describes an export-mlir artifact. A reader should ignore unknown keys.",
        "if": {"properties": {"format_version": {"const": 2}}, "required": ["format_version"]},
        "then": several,
        "else": single,
        "$defs": definitions | {"Operation": _operation_schema()},
    }


def schema_text() -> str:
    """The content of docs/manifest.schema.json."""
    return json.dumps(manifest_schema(), indent=2) + "\n"


def _operation_schema() -> dict[str, Any]:
    by_count: dict[int | None, list[str]] = {}
    for name in OPERATORS:
        by_count.setdefault(OPERAND_COUNTS.get(name), []).append(name)
    return {
        "title": "Operation",
        "description": "[operator, operand, ...], with Python's meaning. A string operand names a symbol.",
        "type": "array",
        "prefixItems": [{"type": "string"}],
        "items": {"anyOf": [{"type": ["boolean", "number", "string"]}, {"$ref": "#/$defs/Operation"}]},
        "anyOf": [
            {"prefixItems": [{"enum": names}], "minItems": 1 + (count or 1)}
            | ({"maxItems": 1 + count} if count else {})
            for count, names in by_count.items()
        ],
    }
