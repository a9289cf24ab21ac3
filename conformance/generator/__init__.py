"""Generates models. The generator needs PyTorch, and nothing of the exporter but its errors."""

from .builder import Admits, Avoid, rebuild
from .case import Case
from .operators import OPERATORS
from .parts import ALL_PROFILES, DTYPES, FORMS, INVALID, MODES, PROFILES, SYMBOLS, Leaf, Move, Recipe, Step
from .plan import Aim, Space
from .strategies import aimed_case, numbered_case

__all__ = [
    "ALL_PROFILES",
    "DTYPES",
    "FORMS",
    "INVALID",
    "MODES",
    "OPERATORS",
    "PROFILES",
    "SYMBOLS",
    "Admits",
    "Aim",
    "Avoid",
    "Case",
    "Leaf",
    "Move",
    "Recipe",
    "Space",
    "Step",
    "aimed_case",
    "numbered_case",
    "rebuild",
]
