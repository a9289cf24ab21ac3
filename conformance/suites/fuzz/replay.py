"""Earlier failures, kept as recipes. No stored code is run: the generator writes each model again."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance._support.stored import read_json, write_whole
from exporter.errors import UsageError

if TYPE_CHECKING:
    from conformance.generator import Recipe

RECIPE_FILE = "recipe.json"
RECIPE_VERSION = 1
_REPLAYED_FILE = "replayed.json"


def recipe_text(recipe: Recipe) -> str:
    return json.dumps({"version": RECIPE_VERSION, **dataclasses.asdict(recipe)}) + "\n"


def earlier_failures(out: Path, resume: bool) -> dict[str, Any]:
    """The stored recipes by folder name. A run that resumes keeps those that it began with."""
    record = out / _REPLAYED_FILE
    if resume:
        return read_json(record, RECIPE_VERSION).get("recipes", {}) if record.exists() else {}
    paths = sorted(out.glob(f"failures/*/{RECIPE_FILE}"))
    recipes = {path.parent.name: read_json(path, RECIPE_VERSION) for path in paths}
    if recipes or record.exists():
        write_whole(record, json.dumps({"version": RECIPE_VERSION, "recipes": recipes}))
    return recipes


def parse_recipe(name: str, data: Mapping[str, Any]) -> Recipe:
    """Every field ends up in source text, so each is a number or one of a few known words."""
    from conformance.generator import DTYPES, MODES, OPERATORS, PROFILES, SYMBOLS, Move, Recipe

    def known(word: Any, words: Any) -> str:
        if word not in words:
            raise ValueError(f"unknown name {word!r}")
        return str(word)

    def numbers(values: Any, below: int) -> tuple[int, ...]:
        if not all(type(it) is int and 0 <= it < below for it in values):
            raise ValueError(f"{values} is out of range")
        return tuple(values)

    def move(it: Mapping[str, Any]) -> Move:
        label, seed = numbers([it["label"], it["seed"]], 10**6)
        operator, dtype = known(it["operator"], OPERATORS), known(it["dtype"], DTYPES)
        shape, choices = numbers(it["shape"], 10**4), numbers(it["choices"], 10**6)
        return Move(label, operator, it["operand"], dtype, shape, seed, bool(it["exposed"]), choices)

    try:
        sizes = tuple(numbers(it, 100) for it in data["other_sizes"])
        if any(len(it) != len(SYMBOLS) for it in sizes):
            raise ValueError("a size is needed for each symbol")
        dtypes = tuple(known(it, DTYPES) for it in data["dtypes"])
        mode, profile = known(data["mode"], MODES), known(data["profile"], PROFILES)
        return Recipe(
            mode, profile, dtypes, sizes, tuple(map(move, data["moves"])), numbers(data["training"], 10**6)
        )
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot replay {name}: its {RECIPE_FILE} is damaged ({problem})") from error
