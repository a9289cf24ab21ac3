"""The operators that models are made of, one module for each family."""

from ..declare import OPERATORS
from . import elementwise, indexing, layers, losses, matrices, movement, mutation, reductions, windows
from .blocks import BLOCKS, EVERYDAY
from .invalid import FALLIBLE

__all__ = [
    "BLOCKS",
    "EVERYDAY",
    "FALLIBLE",
    "OPERATORS",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "matrices",
    "movement",
    "mutation",
    "reductions",
    "windows",
]
