"""Follows a program node by node beside eager PyTorch, to say where a difference begins."""

from .findings import Divergence, NodeRow, Trace
from .probe import Probe
from .search import trace

__all__ = ["Divergence", "NodeRow", "Probe", "Trace", "trace"]
