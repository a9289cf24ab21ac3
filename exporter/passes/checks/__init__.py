"""Passes over run-time checks: proving them, making operations safe, and gathering what is left."""

from .gathering import Failure, gather_checks
from .proofs import drop_checks, prove_checks
from .safety import make_safe

__all__ = ["Failure", "drop_checks", "gather_checks", "make_safe", "prove_checks"]
