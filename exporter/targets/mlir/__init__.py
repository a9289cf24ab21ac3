"""What every MLIR target shares: a builder on the MLIR Python bindings, and the walk over a graph."""

from exporter.targets.rules import RuleTable

from .builder import LONGEST_BOOL_CONSTANT, ModuleBuilder, Port
from .emitter import GraphEmitter
from .native import REDUCTIONS, NativeOp, identity, widened
from .power import power

__all__ = [
    "LONGEST_BOOL_CONSTANT",
    "REDUCTIONS",
    "GraphEmitter",
    "ModuleBuilder",
    "NativeOp",
    "Port",
    "RuleTable",
    "identity",
    "power",
    "widened",
]
