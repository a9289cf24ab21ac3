"""The `onnx` target. What it emits keeps the IR's meaning in ONNX Runtime, with its optimiser on."""

from __future__ import annotations

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.passes import Pass
from exporter.passes.limits import Limits
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Entry, Target

from . import control, elementwise, layers, movement, reductions  # noqa: F401  (they fill the table)
from .model import MODEL_FILE, TEXT_FILE, write_model
from .rewrites import REWRITES
from .table import RULES

__all__ = ["TARGET"]


class OnnxTarget(Target):
    name = "onnx"
    module_file = MODEL_FILE
    text_file = TEXT_FILE
    embeds_weights = True
    has_data_dependent_sizes = True
    limits = Limits(checks_indices=True)

    def early_passes(self) -> list[Pass]:
        return [passes.FUSE]

    def supports(self, node: ir.Node) -> bool:
        return RULES.supports(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        rule = REWRITES.get(node.op.name)
        return rule(*node.inputs, **node.attrs) if rule else None

    def emit(self, entry: Entry) -> dict[str, Content]:
        return write_model(entry)


TARGET = OnnxTarget()
