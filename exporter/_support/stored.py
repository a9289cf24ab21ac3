"""Reads a stored TOML or JSON file into its declared type, and replaces a file in one step.

A format is declared as a msgspec type. Two kinds of `msgspec.Meta` word its errors: a field's `description`
completes "`key` must be ...", and the `title` of a list's items names them, as in "entry 2".
"""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import inspect as schema

from exporter.errors import UsageError

from .nesting import parse_json, parse_toml
from .text import decode_text

Declared = TypeVar("Declared")
Language = Literal["TOML", "JSON"]


def read_stored(
    path: Path, declared: type[Declared], language: Language, newest: int, *, needs_version: bool = True
) -> Declared:
    """`newest` is the highest format version that this release reads."""
    return convert(read_document(path, language, newest, needs_version=needs_version), declared, str(path))


def read_document(
    path: Path, language: Language, newest: int, *, needs_version: bool = True
) -> dict[str, Any]:
    """The file's top-level table, with nothing checked but its version."""
    try:
        text = decode_text(path.read_bytes())
        document = parse_toml(text) if language == "TOML" else parse_json(text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid {language}: {error}") from error
    if needs_version or not isinstance(document, dict) or "version" in document:
        check_version(document, newest, path)
    return dict(document)


def check_version(document: object, newest: int, path: Path) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} does not state its format: it needs `version` set to {newest}")
    if version > newest:
        raise UsageError(f"{path} has format version {version}; this release reads up to version {newest}")


def check_keys(keys: Iterable[str], allowed: Collection[str], place: str) -> None:
    for key in keys:
        if key not in allowed:
            close = difflib.get_close_matches(key, allowed, 1)
            advice = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(allowed)}"
            raise UsageError(f"{place}: unknown key `{key}`; {advice}")


def convert(data: object, declared: type[Declared], place: str) -> Declared:
    """Parsed data as the declared type. An error begins with `place`, and names the key."""
    try:
        return msgspec.convert(data, declared)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
    place, key, field_type, found_type = _follow(path, schema.type_info(declared), place)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        check_keys([unknown[1]], _fields(found_type), f"{place}, `{key}`" if key else place)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        key, field_type = f"{key}.{missing[1]}".lstrip("."), _fields(found_type).get(missing[1])
        problem = "this key is missing"
    if description := _annotation(field_type, "description"):
        raise UsageError(f"{place}: `{key}` must be {description}")
    raise UsageError(f"{place}, `{key}`: {problem}" if key else f"{place}: {problem}")


def _follow(
    path: str, found: schema.Type | None, place: str
) -> tuple[str, str, schema.Type | None, schema.Type | None]:
    """Walks a path such as `.expect[1].reason`.

    Returns the place with any titled items added, the key below that place, the type of the last field on
    the way, and the type at the path's end.
    """
    key, field_type = "", None
    for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        if name:
            key, field_type = f"{key}.{name}".lstrip("."), _fields(found).get(name)
            found = field_type
            continue
        lists = [form for form in _forms(found) if isinstance(form, schema.CollectionType)]
        found = lists[0].item_type if lists else None
        if title := _annotation(found, "title"):
            place, key, field_type = f"{place}, {title} {int(index) + 1}", "", None
        elif not _annotation(field_type, "description"):
            key += f"[{index}]"
    return place, key, field_type, found


def _forms(node: schema.Type | None) -> Iterator[schema.Type]:
    """The type itself, then whatever its annotations and unions wrap."""
    if node is not None:
        yield node
    if isinstance(node, schema.Metadata):
        yield from _forms(node.type)
    elif isinstance(node, schema.UnionType):
        for member in node.types:
            yield from _forms(member)


def _fields(node: schema.Type | None) -> dict[str, schema.Type]:
    return {field.encode_name: field.type for form in _forms(node) for field in getattr(form, "fields", ())}


def _annotation(node: schema.Type | None, name: str) -> str | None:
    notes = (form.extra_json_schema or {} for form in _forms(node) if isinstance(form, schema.Metadata))
    return next((note[name] for note in notes if name in note), None)


def write_whole(path: Path, content: str | Callable[[Path], object]) -> None:
    """Replaces the file in one step, so that a reader never finds half of it.

    `content` is the text, or a function that writes the file at the path that it is given.
    """
    partial = path.with_name(f".export-mlir-partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            partial.write_text(content, encoding="utf-8", errors="backslashreplace")
        else:
            content(partial)
        os.replace(partial, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
