"""From aten to the IR. `rules` has one module for each family of operators."""

from . import rules
from .driver import Lowered, lower

__all__ = ["Lowered", "lower", "rules"]
