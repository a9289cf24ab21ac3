"""The JSON Schema of manifest.json, generated from its declaration.

`make docs` writes the published copy.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from .manifest import FileListing, Manifest
from .sizes import OPERAND_COUNTS, OPERATORS


@dataclass(frozen=True)
class ManifestFile(FileListing, Manifest):
    """The manifest.json of an export-mlir artifact. A reader should ignore keys that it does not know."""


def manifest_schema() -> dict[str, Any]:
    """Describes each key by itself. That the keys agree, as in the symbols that shapes use, is beyond it."""
    definitions = msgspec.json.schema(ManifestFile)["$defs"]
    root = definitions.pop(ManifestFile.__name__)
    root["required"].append("format_version")
    definitions["Tree"] |= {
        "description": "A nested Python value: a tensor, a constant or a container.",
        "anyOf": [{"required": keys} for keys in (["tensor"], ["value"], ["kind", "items"])],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "manifest.json",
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
