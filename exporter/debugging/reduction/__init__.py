"""Cuts a module that a runtime gets wrong down to the fewest operators that still fail. Needs no PyTorch."""

from .search import MOST_TRIALS, find_reference, reduce_failure
from .trials import Bench, Engines, Trial, error_text
from .upstream import Launch, positional_npz, upstream_files, write_upstream

__all__ = [
    "MOST_TRIALS",
    "Bench",
    "Engines",
    "Launch",
    "Trial",
    "error_text",
    "find_reference",
    "positional_npz",
    "reduce_failure",
    "upstream_files",
    "write_upstream",
]
