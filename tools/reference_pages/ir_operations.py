"""The reference page of the IR."""

from __future__ import annotations

from collections.abc import Iterable

from exporter import ir

from .markdown import code, document, prose, table

_INTRODUCTION = """\
A target translates these operations, which are the values of `exporter.ir.OPS`.
[Architecture](architecture.md#the-ir) describes graphs, types and sizes, and
[Custom targets](../how-to/custom-targets.md) shows how to translate a graph.
`export-mlir inspect MODEL --stage ir` prints a model's IR.

In a signature, the operands (`node.inputs`) come first, and the attributes (`node.attrs`) are the
keyword-only parameters. Each operation is defined in [exporter/ir/ops](../../exporter/ir/ops), with its type
rule."""


def page() -> str:
    ops = sorted(ir.OPS.values(), key=lambda op: op.name)
    primitives = [op for op in ops if not op.composite]
    return document(
        "The IR",
        [
            _INTRODUCTION,
            "## Dtypes",
            ", ".join(code(f"DType.{dtype.name}") for dtype in ir.DType) + ".",
            "## Traits",
            "`node.has(ir.Trait.VIEW)` asks whether a node's operation has a trait.",
            table(["trait", "meaning"], [[code(trait.name), prose(trait.value)] for trait in ir.Trait]),
            "## Primitives without an expansion",
            "If a target lacks one of these, the exporter tries a wider dtype or a fallback, or refuses.",
            _operations(op for op in primitives if not op.expand),
            "## Primitives with an expansion",
            "A target that lacks one of these gets its expansion. Some expansions cover only some nodes.",
            _operations(op for op in primitives if op.expand),
            "## Composites",
            "A composite means its expansion into primitives. `--keep` and `--expand` take these names.",
            _operations(op for op in ops if op.composite),
        ],
    )


def _operations(ops: Iterable[ir.Op]) -> str:
    def traits(op: ir.Op) -> str:
        return ", ".join(code(trait.name) for trait in ir.Trait if trait in op.traits)

    rows = [[code(f"{op.name}({op.signature})"), prose(op.doc), traits(op)] for op in ops]
    return table(["operation", "meaning", "traits"], rows)
