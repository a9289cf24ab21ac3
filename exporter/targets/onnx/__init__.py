"""The `onnx` target."""

from __future__ import annotations

import functools

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.departures import is_plain, unrecorded
from exporter.passes import Pass
from exporter.passes.halves import compute_in_half
from exporter.passes.limits import Limits
from exporter.passes.rewrite import Rewritten
from exporter.targets.base import Entry, Target

from . import control, elementwise, layers, movement, norms, recurrent, reductions, windows  # noqa: F401
from .exactness import make_exact
from .forms import to_forms
from .functions import find_functions
from .model import MODEL_FILE, SINGLE_FILE, TEXT_FILE, write_model
from .opsets import DEFAULT, LATER_OPERATORS, NEWEST, OPSET
from .quantization import store_nibbles, to_fusable_forms
from .rewrites import REWRITES
from .table import RULES
from .transformers import FIRST_OPSET, find_transformer_operators
from .unsigned_levels import LARGEST_SAFE_WEIGHT, to_unsigned_levels

__all__ = ["TARGET"]


class OnnxTarget(Target):
    name = "onnx"
    module_file = MODEL_FILE
    text_file = TEXT_FILE
    embeds_weights = True
    folds_weights = True
    largest_weight_level = LARGEST_SAFE_WEIGHT
    has_data_dependent_sizes = True
    limits = Limits(checks_indices=True)
    declared_options = (OPSET, SINGLE_FILE)

    @property
    def _opset(self) -> int:
        return self.options[OPSET] or DEFAULT

    def early_passes(self) -> list[Pass]:
        def transformer_operators(graph: ir.Graph) -> ir.Graph:
            return find_transformer_operators(graph) if is_plain() and self._opset >= FIRST_OPSET else graph

        return [
            Pass("onnx-functions", find_functions),
            Pass("compute-in-half", compute_in_half),
            # Mobile engines lack Gelu, but have each operator of the approximation that a model spells out.
            Pass("fuse", lambda graph: passes.fuse(graph, tanh_gelu=not is_plain())),
            Pass("onnx-forms", to_forms),
            Pass("fusable-levels", to_fusable_forms),
            Pass("transformer-operators", transformer_operators),
            Pass("onnx-exactness", functools.partial(make_exact, opset=self._opset)),
        ]

    def late_passes(self, keep: frozenset[str]) -> list[Pass]:
        return [
            Pass("unsigned-levels", to_unsigned_levels),
            Pass("store-nibbles", functools.partial(store_nibbles, opset=self._opset)),
        ]

    def supports(self, node: ir.Node) -> bool:
        may_raise_opset = node.is_a("bitcast") and self.options[OPSET] is None
        return RULES.supports_at(node, LATER_OPERATORS["BitCast"] if may_raise_opset else self._opset)

    def rewrite(self, node: ir.Node) -> Rewritten:
        rule = REWRITES.get(node.op.name)
        return rule(*node.inputs, **node.attrs) if rule else None

    def why_not(self, node: ir.Node) -> str:
        with unrecorded():
            later = (opset for opset in range(self._opset + 1, NEWEST + 1) if RULES.supports_at(node, opset))
            first = None if self.supports(node) else next(later, None)
        return f"ONNX has this from opset {first}, and the export is for opset {self._opset}" if first else ""

    def emit(self, entry: Entry) -> dict[str, Content]:
        return write_model(entry, self._opset, self.options[SINGLE_FILE])


TARGET = OnnxTarget()
