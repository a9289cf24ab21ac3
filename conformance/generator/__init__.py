"""Generates models. The generator needs PyTorch, and nothing of the exporter but its errors."""

from .builder import Avoid, Limits, rebuild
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
    "Aim",
    "Avoid",
    "Case",
    "Leaf",
    "Limits",
    "Move",
    "Recipe",
    "Space",
    "Step",
    "aimed_case",
    "numbered_case",
    "rebuild",
]
