"""Vendors' toolchains, each in an environment of its own in the user's cache."""

from .catalog import TOOLCHAINS, Installation, Toolchain, locate
from .programs import run_program

__all__ = ["TOOLCHAINS", "Installation", "Toolchain", "locate", "run_program"]
