"""Passes over run-time checks: proving them, making operations safe, and gathering what is left."""

from .arguments import Demand, argument_checks
from .gathering import Failure, gather_checks
from .overflow import check_overflow
from .proofs import drop_checks, prove_checks
from .safety import make_safe
from .signs import check_nan_signs
from .wrapping import wrap_sums, wrapping

__all__ = [
    "Demand",
    "Failure",
    "argument_checks",
    "check_nan_signs",
    "check_overflow",
    "drop_checks",
    "gather_checks",
    "make_safe",
    "prove_checks",
    "wrap_sums",
    "wrapping",
]
