"""KEY=VALUE options. Each runtime and target declares its own, and `parse_options` checks them all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from exporter.errors import UsageError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Option(Generic[Value]):
    name: str
    default: Value
    # Raises ValueError for text that is not a valid value.
    parse: Callable[[str], Value]
    # Completes the sentence "the option must be ...". If empty, the ValueError's message does.
    expected: str = ""


@dataclass(frozen=True)
class Options:
    """The options that were given, indexed by their declarations."""

    values: Mapping[str, Any]
    # The options that are passed on unread.
    flags: Mapping[str, str]

    def __getitem__(self, option: Option[Value]) -> Value:
        return self.values.get(option.name, option.default)


def parse_options(
    owner: str,
    given: Mapping[str, object],
    declared: Sequence[Option[Any]],
    flag_prefix: str | None = None,
    kind: str = "runtime",
) -> Options:
    """Raises UsageError for a bad value or an unknown name. A name with `flag_prefix` is always known."""
    names = [option.name for option in declared]
    flags = {name: str(value) for name, value in given.items() if name not in names}
    if unknown := [name for name in flags if flag_prefix is None or not name.startswith(flag_prefix)]:
        known = ", ".join([*names, f"{flag_prefix}*"] if flag_prefix else names)
        listed = f"its options are {known}" if known else f"it has no {kind} options"
        raise UsageError(f"{owner} has no option {min(unknown)!r}; {listed}")
    return Options({option.name: _value(option, given, kind) for option in declared}, flags)


def _value(option: Option[Value], given: Mapping[str, object], kind: str) -> Value:
    if option.name not in given:
        return option.default
    text = str(given[option.name])
    try:
        return option.parse(text)
    except (ValueError, OverflowError) as error:
        raise UsageError(
            f"the {kind} option {option.name} must be {option.expected or error}, not {text!r}"
        ) from None


def choice(name: str, choices: Collection[str]) -> Option[str]:
    """An option that is one of `choices`, in any case. The first is the default."""
    listed = list(choices)
    lowered = [spelling.lower() for spelling in listed]
    return Option(
        name, listed[0], lambda text: listed[lowered.index(text.lower())], f"one of {', '.join(listed)}"
    )


def switch(name: str) -> Option[bool]:
    """An option that is true or false, and false by default."""
    return Option(name, False, lambda text: bool(["false", "true"].index(text.lower())), "true or false")
