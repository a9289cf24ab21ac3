"""The options of runtimes. Each runtime declares its own, and `parse_options` checks them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from exporter.errors import UsageError

Value = TypeVar("Value")

_MOST_THREADS = 4096


@dataclass(frozen=True)
class Option(Generic[Value]):
    name: str
    default: Value
    # Raises ValueError for text that is not a valid value.
    parse: Callable[[str], Value]
    # Completes the sentence "the option must be ...".
    expected: str = ""


@dataclass(frozen=True)
class Options:
    """The options that a runtime was given, indexed by their declarations."""

    values: Mapping[str, Any]
    # The options that the runtime passes on unread.
    flags: Mapping[str, str]

    def __getitem__(self, option: Option[Value]) -> Value:
        return self.values[option.name]


def parse_options(
    runtime: str, given: Mapping[str, object], declared: Sequence[Option[Any]], flag_prefix: str | None = None
) -> Options:
    """Raises UsageError for a bad value or an unknown name. A name with `flag_prefix` is always known."""
    names = [option.name for option in declared]
    flags = {name: str(value) for name, value in given.items() if name not in names}
    if unknown := [name for name in flags if flag_prefix is None or not name.startswith(flag_prefix)]:
        known = ", ".join([*names, f"{flag_prefix}*"] if flag_prefix else names)
        raise UsageError(f"{runtime} has no option {min(unknown)!r}; its options are {known}")
    return Options({option.name: _value(option, given) for option in declared}, flags)


def _value(option: Option[Value], given: Mapping[str, object]) -> Value:
    if option.name not in given:
        return option.default
    text = str(given[option.name])
    try:
        return option.parse(text)
    except (ValueError, OverflowError):
        raise UsageError(
            f"the runtime option {option.name} must be {option.expected}, not {text!r}"
        ) from None


def choice(name: str, choices: Collection[str]) -> Option[str]:
    """An option that is one of `choices`, in any case. The first is the default."""
    listed = list(choices)
    lowered = [spelling.lower() for spelling in listed]
    return Option(
        name, listed[0], lambda text: listed[lowered.index(text.lower())], f"one of {', '.join(listed)}"
    )


def _thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) > _MOST_THREADS:
        raise ValueError(text)
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


# 0 leaves the number to the engine, which usually takes all the cores.
THREADS: Option[int | None] = Option("threads", None, _thread_count, f"a number up to {_MOST_THREADS}")
TIMEOUT = Option("timeout", 600.0, _seconds, "a positive number of seconds")
