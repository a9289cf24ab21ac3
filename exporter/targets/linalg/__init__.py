"""Linalg on tensors, with only the upstream dialects linalg, tensor, arith, math, scf and func."""

from __future__ import annotations

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.passes import Pass
from exporter.passes.quantization.products import MULTIPLY_LEVELS
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Entry, Target
from exporter.targets.mlir import ModuleBuilder, RuleTable, widened

from . import control, forms, loops, movement, named
from .emitter import Emitter
from .scalars import SCALARS

__all__ = ["TARGET"]

RULES = RuleTable(control.RULES, loops.RULES, movement.RULES, named.RULES)


class Linalg(Target):
    name = "linalg"

    def early_passes(self) -> list[Pass]:
        return [passes.FUSE, MULTIPLY_LEVELS, passes.SLICE_WINDOWS, passes.VARY_TERMS]

    def late_passes(self, keep: frozenset[str]) -> list[Pass]:
        return [
            passes.UNSHARE_PREFIXES,
            passes.MARK_ROW_WRITES,
            Pass("linalg-forms", forms.to_forms),
            Pass("fuse-groups", loops.fuse_groups),
        ]

    def supports(self, node: ir.Node) -> bool:
        return SCALARS.supports(node) or forms.FORMS.supports(node) or RULES.supports(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        name = node.op.name
        if (
            node.is_a("linear", "conv_transpose") and node.output.dtype.is_half
        ):  # The bias comes before rounding.
            return widened(node)
        rule = forms.ALTERNATIVES.get(name)
        return rule(*node.inputs, **node.attrs) if rule else None

    def emit(self, entry: Entry) -> dict[str, Content]:
        with ModuleBuilder(unsigned=False) as builder:
            Emitter(builder, RULES).main(entry)
            return {self.module_file: builder.text()}


TARGET = Linalg()
