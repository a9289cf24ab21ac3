"""Known faults: which results they explain, and what a generator should steer around."""

from .entries import Expectation, Expectations
from .files import add_expectations, load_expectations

__all__ = ["Expectation", "Expectations", "add_expectations", "load_expectations"]
