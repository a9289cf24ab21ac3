"""Reading and writing the suite's own files."""

from __future__ import annotations

import difflib
import json
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from exporter.errors import UsageError


def read_toml(path: Path, newest: int) -> dict[str, Any]:
    return _read(path, newest, tomllib.loads, "TOML")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    return _read(path, newest, json.loads, "JSON")


def _read(path: Path, newest: int, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        document = parse(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid {language}: {error}") from error
    check_version(document, newest, path)
    return dict(document)


def check_version(document: Any, newest: int, path: Path) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise UsageError(f"{path} does not state its format: it needs `version` set to {newest}")
    if version > newest:
        raise UsageError(f"{path} has format version {version}; this release reads up to version {newest}")


def check_keys(table: Mapping[str, Any], allowed: Collection[str], place: str) -> None:
    for key in table:
        if key not in allowed:
            close = difflib.get_close_matches(key, allowed, 1)
            advice = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(allowed)}"
            raise UsageError(f"{place}: unknown key `{key}`; {advice}")


def write_whole(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader never finds half of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    os.replace(partial, path)


def through_json(data: Any) -> Any:
    """The data as it would be read back. What standard JSON cannot hold, such as NaN, becomes text."""
    return json.loads(json.dumps(data, default=str), parse_constant=str)


def inside(folder: Path, relative: str) -> Path:
    """The path in the folder. Raises if it leads elsewhere, by a link too."""
    path = folder / relative
    if "\0" in relative or folder.resolve() not in path.resolve().parents:
        raise UsageError(f"the path {relative!r} leads outside {folder}")
    return path
