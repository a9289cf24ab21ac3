"""From a transformers model that generates to the entries of a generator. Imports transformers."""

from .planning import Plan, Sizes, plan_generator
from .text_files import text_files

__all__ = ["Plan", "Sizes", "plan_generator", "text_files"]
