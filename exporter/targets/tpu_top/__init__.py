"""The `top` dialect of Sophgo's TPU-MLIR, with its .npz of weights. Every tensor in it is float32."""

from __future__ import annotations

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.ir import DType
from exporter.passes import Pass
from exporter.passes.limits import Limits
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Entry, Target
from exporter.targets.mlir import ModuleBuilder, RuleTable
from exporter.targets.translate import unrolling

from . import elementwise, far_arguments, integers, layers, levels, movement
from .emitter import WEIGHT_FILE, Emitter

__all__ = ["TARGET"]

RULES = RuleTable(elementwise.RULES, layers.RULES, movement.RULES)
_MOST_UNROLLED_NODES = 100_000
_WHOLE = [dtype for dtype in ir.COMPUTED_DTYPES if not dtype.is_float]


class TpuTop(Target):
    name = "tpu-top"
    embeds_weights = True
    limits = Limits(
        dtypes=frozenset([DType.F32, *_WHOLE]),
        passed_as=dict.fromkeys(_WHOLE, DType.F32),
        max_rank=4,
        scalars=False,
        empty_tensors=False,
        dynamic_sizes=False,
    )

    def early_passes(self) -> list[Pass]:
        truncate = Pass(
            "explicit-truncation", lambda graph: passes.rewrite(graph, integers.explicit_truncation)
        )
        rescale = Pass("rescale-quotients", lambda graph: passes.rewrite(graph, far_arguments.quotient))
        return [
            Pass("refuse-int8", levels.refuse_int8_layers),
            unrolling(_MOST_UNROLLED_NODES),
            passes.FUSE,
            truncate,
            rescale,
        ]

    def supports(self, node: ir.Node) -> bool:
        return RULES.supports(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        for rule in (integers.in_floats, layers.other_form, elementwise.other_form, far_arguments.wave):
            if (result := rule(node)) is not None:
                return result
        return None

    def notices(self, graph: ir.Graph) -> list[str]:
        if not integers.to_watch(graph):
            return []
        return ["tpu-top holds integers as float32, exact below 2^24; a call with larger integers is refused"]

    def emit(self, entry: Entry) -> dict[str, Content]:
        with ModuleBuilder(unregistered_dialects=True) as builder:
            emitter = Emitter(builder, RULES)
            emitter.main(entry)
            return {self.module_file: builder.text(), WEIGHT_FILE: emitter.weights.as_npz}


TARGET = TpuTop()
