"""Earlier failures, kept as recipes. No stored code is run: the generator writes each model again."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from conformance._support.plain import to_plain
from exporter._support.stored import convert, read_document, read_stored, write_whole
from exporter.errors import UsageError

if TYPE_CHECKING:
    from conformance.generator import Recipe

    from .database import Database

RECIPE_FILE = "recipe.json"
RECIPE_VERSION = 1
_REPLAYED_FILE = "replayed.json"
_USUAL_FORM = ("form", "exact")  # It is left out of a stored recipe.


class _Replayed(msgspec.Struct):
    """The recipes that a run began with. Workers parse them, since that needs PyTorch."""

    version: int
    recipes: dict[str, dict[str, Any]] = {}


def recipe_text(recipe: Recipe) -> str:
    fields = {key: value for key, value in to_plain(recipe).items() if (key, value) != _USUAL_FORM}
    return json.dumps({"version": RECIPE_VERSION, **fields}) + "\n"


def read_recipes(paths: Iterable[Path]) -> dict[str, Any]:
    """By the name of their folder."""
    return {path.absolute().parent.name: read_document(path, "JSON", RECIPE_VERSION) for path in paths}


def earlier_failures(out: Path, resume: bool, database: Database) -> dict[str, Any]:
    """The recipes of the failures' folders by folder name, then the database's others.

    A run that resumes keeps those that it began with.
    """
    record = out / _REPLAYED_FILE
    if resume:
        return read_stored(record, _Replayed, "JSON", RECIPE_VERSION).recipes if record.exists() else {}
    paths = sorted(out.glob(f"failures/*/{RECIPE_FILE}"))
    recipes = read_recipes(paths)
    recipes |= {name: recipe for name, recipe in database.recipes().items() if recipe not in recipes.values()}
    if recipes or record.exists():
        write_whole(record, json.dumps(to_plain(_Replayed(RECIPE_VERSION, recipes))))
    return recipes


def parse_recipe(name: str, data: Mapping[str, Any]) -> Recipe:
    """Every field ends up in source text, so each is a number or one of a few known words."""
    from conformance.generator import (  # Needs PyTorch.
        ALL_PROFILES,
        DTYPES,
        FORMS,
        MODES,
        OPERATORS,
        Move,
        Recipe,
    )

    place = f"cannot replay {name}: its {RECIPE_FILE} is damaged"
    recipe = convert(data, Recipe, place)
    # A default in place of a lost key would replay another model than the one that failed.
    for stored, declared in [(data, Recipe), *((move, Move) for move in data.get("moves", ()))]:
        if missing := {field.name for field in dataclasses.fields(declared)} - stored.keys() - {"form"}:
            raise UsageError(f"{place}: the key `{min(missing)}` is missing")
    for key, words, known in (
        ("mode", [recipe.mode], MODES),
        ("form", [recipe.form], FORMS),
        ("profile", [recipe.profile], ALL_PROFILES),
        ("dtype", [*recipe.dtypes, *(move.dtype for move in recipe.moves)], DTYPES),
        ("operator", [move.operator for move in recipe.moves], OPERATORS),
    ):
        if unknown := set(words) - set(known):
            raise UsageError(f"{place}: unknown {key} {min(unknown)!r}")
    return recipe
