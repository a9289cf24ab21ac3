"""TOSA 1.0 at level 8K, in its integer and floating-point profiles."""

from __future__ import annotations

from collections.abc import Callable

from exporter import ir, passes
from exporter.artifact.contents import Content
from exporter.ir import DType
from exporter.passes import Pass
from exporter.passes.checks import wrapping
from exporter.passes.fallbacks import angles, in_wider_dtype
from exporter.passes.fallbacks.weaker import PLAIN_TANH
from exporter.passes.limits import Limits
from exporter.passes.quantization.integer_only import to_integers
from exporter.passes.quantization.products import MULTIPLY_LEVELS
from exporter.passes.rewrite import Rewritten, revisit
from exporter.targets.base import Entry, Target
from exporter.targets.mlir import ModuleBuilder
from exporter.targets.translate import unrolling

from . import integers, windows  # noqa: F401
from .emitter import Emitter
from .rules import DEEPEST_NESTING, DTYPES, LARGEST_BYTES, RULES, nesting

__all__ = ["TARGET"]

_MOST_UNROLLED_NODES = 4000


def _random_bits(key: ir.Value, **attrs: ir.Attribute) -> Rewritten:
    mark, expand = len(ir.cursor().graph.nodes), ir.OPS["random_bits"].expand
    return expand and revisit(mark, [expand(key, **attrs)], wrapping)


def _tanh(x: ir.Value) -> ir.Value:
    """The Taylor series near zero."""
    square = x * x
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square * x + x
    return ir.select(square < 1 / 16, series, PLAIN_TANH(x))


_REWRITES = ir.OpTable[Callable[..., Rewritten]](
    {
        "tanh": _tanh,
        "sin": angles.sine,
        "cos": angles.cosine,
        "random_bits": _random_bits,
        "conv": windows.other_conv,
        "integer_conv": windows.other_integer_conv,
        "conv_weight_grad": windows.weight_gradient,
        "avg_pool": windows.padded_average,
    }
)


class Tosa(Target):
    name = "tosa"
    inlines_levels = True
    limits = Limits(
        DTYPES, max_rank=6, empty_tensors=False, dynamic_sizes=False, channels_last=True, wraps_sums=False
    )

    def early_passes(self) -> list[Pass]:
        return [
            unrolling(_MOST_UNROLLED_NODES),
            Pass("to-integers", to_integers),
            MULTIPLY_LEVELS,
            passes.SLICE_WINDOWS,
            passes.UNSHARE_PREFIXES,
            passes.VARY_TERMS,
            passes.MARK_ROW_WRITES,
        ]

    def supports(self, node: ir.Node) -> bool:
        return RULES.supports(node) and not _is_too_large(node)

    def rewrite(self, node: ir.Node) -> Rewritten:
        if (not node.op.composite or node.is_a("linear")) and (wide := in_wider_dtype(node)) is not None:
            return wide
        rule = _REWRITES.get(node.op.name)
        return rule(*node.inputs, **node.attrs) if rule else None

    def why_not(self, node: ir.Node) -> str:
        if nesting(node) > DEEPEST_NESTING:
            return f"TOSA's level 8K nests at most {DEEPEST_NESTING} branches and loops"
        return "a TOSA tensor holds less than 2 GiB" if _is_too_large(node) else ""

    def notices(self, graph: ir.Graph) -> list[str]:
        nodes = list(graph.walk())
        dtypes = {value.dtype for value in graph.inputs} | {
            value.dtype for node in nodes for value in node.outputs
        }
        needed = {"bf16": DType.BF16 in dtypes, "controlflow": any(node.regions for node in nodes)}
        return [
            f"the module needs TOSA's {name} extension" for name, is_needed in needed.items() if is_needed
        ]

    def emit(self, entry: Entry) -> dict[str, Content]:
        with ModuleBuilder(unsigned=False) as builder:
            Emitter(builder, RULES).main(entry)
            # The dialect's own syntax changes from one release of MLIR to the next.
            return {self.module_file: builder.text(generic=True)}


def _is_too_large(node: ir.Node) -> bool:
    return any(
        value.numel * value.dtype.numpy.itemsize > LARGEST_BYTES for value in (*node.inputs, *node.outputs)
    )


TARGET = Tosa()
