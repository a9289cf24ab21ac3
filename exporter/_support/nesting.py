"""Refuses deeply nested data where it enters, so that the code that reads the data may recurse."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

DEEPEST = 100
# tomllib takes quadratic time and memory on a dotted key.
_LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{DEEPEST}}}""")


class TooDeep(ValueError):
    def __init__(self, limit: int = DEEPEST) -> None:
        super().__init__(f"it is nested more than {limit} deep")


def is_too_deep(value: object, limit: int = DEEPEST) -> bool:
    """Whether mappings, lists and tuples nest beyond the limit. A container that holds itself does."""
    level = [value]
    for _ in range(limit + 1):
        containers = {id(item): item for item in level if isinstance(item, (list, tuple, Mapping))}
        if not containers:
            return False
        level = [
            item
            for container in containers.values()
            for item in (container.values() if isinstance(container, Mapping) else container)
        ]
    return True


def parse_json(text: str | bytes, limit: int = DEEPEST) -> Any:
    """Raises ValueError with the reason."""
    return _within(limit, lambda: json.loads(text))


def parse_toml(text: str) -> Any:
    """Raises ValueError with the reason."""
    if _LONG_DOTTED_KEY.search(text):
        raise TooDeep
    return _within(DEEPEST, lambda: tomllib.loads(text))


def _within(limit: int, parse: Callable[[], object]) -> object:
    try:
        document = parse()
    except RecursionError:
        raise TooDeep(limit) from None
    if is_too_deep(document, limit):
        raise TooDeep(limit)
    return document
