"""Declared types as plain data, ready for `json.dumps`.

The standard library writes the text: msgspec's encoder refuses the lone surrogates of a runtime's output.
"""

from __future__ import annotations

import datetime
import json
from typing import Any

import msgspec

_TOML_TIMES = (datetime.datetime, datetime.date, datetime.time)


def to_plain(value: object) -> Any:
    """Dataclasses and structs become dicts, enums their values, and bytes base64."""
    return msgspec.to_builtins(value, enc_hook=through_json, builtin_types=_TOML_TIMES)


def through_json(data: object) -> Any:
    """The data as it would be read back. What standard JSON cannot hold, such as NaN, becomes text."""
    return json.loads(json.dumps(data, default=str), parse_constant=str)
