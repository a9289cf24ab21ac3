"""Cuts a module that a runtime gets wrong down to the fewest operators that still fail. Needs no PyTorch."""

from .search import MOST_TRIALS, reduce_failure
from .trials import Engines, Trial, error_text
from .upstream import Launch, positional_npz, upstream_files

__all__ = [
    "MOST_TRIALS",
    "Engines",
    "Launch",
    "Trial",
    "error_text",
    "positional_npz",
    "reduce_failure",
    "upstream_files",
]
