"""Linalg on tensors, with only the upstream dialects linalg, tensor, arith, math, scf and func."""

from __future__ import annotations

import dataclasses
from typing import Any

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.targets.base import Entry, Target
from exporter.targets.mlir import ModuleBuilder, RuleTable, widened

from . import control, forms, loops, movement, named
from .emitter import Emitter
from .scalars import SCALARS

__all__ = ["TARGET"]

RULES = RuleTable(control.RULES | loops.RULES | movement.RULES | named.RULES)


class Linalg(Target):
    name = "linalg"
    runtimes = ("iree",)

    def prepare(self, graph: ir.Graph) -> ir.Graph:
        return passes.fuse(graph)

    def supports(self, node: ir.Node) -> bool:
        name = node.op.name
        if name == "conv":  # No named operation has groups and three spatial axes.
            return node.attrs["groups"] == 1 or node.output.rank < 5
        if name in ("atan2", "tan"):  # IREE takes these from the C library only for float64.
            return node.output.dtype is ir.DType.F64
        if name in ("erf", "expm1", "log1p"):  # For float64 it lacks the first, and is inexact near zero.
            return node.output.dtype is not ir.DType.F64
        if name == "pad":
            return not any(node.attrs["interior"])
        return name in RULES or name in SCALARS or name in forms.FORMS or name == "broadcast"

    def rewrite(self, node: ir.Node) -> Any:
        name = node.op.name
        if (
            name in ("linear", "conv_transpose") and node.output.dtype.is_half
        ):  # The bias comes before rounding.
            return widened(node)
        rule = forms.ALTERNATIVES.get(name)
        return rule(*node.inputs, **node.attrs) if rule else None

    def emit(self, entry: Entry) -> dict[str, Content]:
        graph = loops.fuse_groups(forms.to_forms(passes.unshare_prefixes(entry.graph)))
        with ModuleBuilder(unsigned=False) as builder:
            Emitter(builder, RULES).main(dataclasses.replace(entry, graph=graph))
            return {self.module_file: builder.text()}


TARGET = Linalg()
