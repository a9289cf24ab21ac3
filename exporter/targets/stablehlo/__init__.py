"""StableHLO, with nothing from any other dialect but the annotations of a sharded module."""

from __future__ import annotations

import functools

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.passes import Pass
from exporter.passes.quantization.products import MULTIPLY_LEVELS
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Entry, Target
from exporter.targets.mlir import ModuleBuilder, widened

from . import forms, shardy
from .composites import wrap_composites
from .emitter import Emitter
from .portable import PORTABLE_FILE, VERSION, serialize
from .products import round_products
from .rules import RULES

__all__ = ["TARGET"]


class StableHLO(Target):
    name = "stablehlo"
    wraps_composites = True
    shards = True
    declared_options = (VERSION,)

    def early_passes(self) -> list[Pass]:
        return [passes.FUSE, MULTIPLY_LEVELS, passes.SLICE_WINDOWS]

    def late_passes(self, keep: frozenset[str]) -> list[Pass]:
        return [
            Pass("round-products", round_products),
            Pass("wrap-composites", functools.partial(wrap_composites, self, keep=keep)),
            Pass("stablehlo-forms", forms.to_forms),
        ]

    def supports(self, node: ir.Node) -> bool:
        return forms.FORMS.supports(node) or RULES.supports(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        if node.is_a("linear") and node.output.dtype.is_half:  # The bias is added before rounding.
            return widened(node)
        return None

    def emit(self, entry: Entry) -> dict[str, Content]:
        with ModuleBuilder(unregistered_dialects=bool(entry.mesh)) as builder:
            Emitter(builder, RULES, {}).main(entry)
            if entry.mesh:
                shardy.annotate(builder, entry)
            text = builder.text()
        files: dict[str, Content] = {self.module_file: text}
        if version := self.options[VERSION]:
            files[PORTABLE_FILE] = serialize(text, version)
        return files


TARGET = StableHLO()
