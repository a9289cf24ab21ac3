"""Turns the guards on a dynamic size into a range or a multiple, and states what the user did not ask for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from exporter.artifact.manifest import SymbolSpec
from exporter.artifact.size_rules import solve
from exporter.frontend.capture.dynamic_sizes import Axis
from exporter.ir.sizes import Guard


def solved(symbols: Sequence[SymbolSpec], guards: list[Guard]) -> tuple[list[SymbolSpec], list[Guard]]:
    """A symbol's least and greatest valid size become its range. The guards stay, for those between."""
    found = []
    for symbol in symbols:
        if rule := solve(symbol.name, symbol.min, symbol.max, guards):
            note = symbol.note if rule.low == symbol.min else None
            symbol = dataclasses.replace(symbol, min=rule.low, max=rule.high, note=note)
        found.append(symbol)
    return found, guards


def in_words(symbols: Sequence[SymbolSpec], guards: Sequence[Guard], asked: Mapping[str, Axis]) -> list[str]:
    notices = []
    for symbol in symbols:
        axis, rule = asked[symbol.name], solve(symbol.name, symbol.min, symbol.max, guards)
        if rule and (rule.low > max(axis.low, 1) or rule.high != axis.high or rule.step != 1 or symbol.note):
            why = f": {symbol.note}" if symbol.note else ", and not all of those" * (rule.step is None)
            notices.append(f"{symbol.name} must be {rule}{why}")
    return notices
