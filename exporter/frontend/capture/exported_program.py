"""Takes the result of `torch.export` as a model."""

from __future__ import annotations

from typing import Any

import torch


def dynamic_shapes_of(program: torch.export.ExportedProgram, tensor_names: list[str]) -> dict[str, Any]:
    """The axes that were dynamic for `torch.export`. The program's own guards relate them again."""
    user_inputs = set(program.graph_signature.user_inputs)
    values = [
        node.meta.get("val")
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in user_inputs
    ]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return {
        name: {
            axis: _dim(program, size) for axis, size in enumerate(tensor.shape) if not isinstance(size, int)
        }
        for name, tensor in zip(tensor_names, tensors, strict=False)
    }


def _dim(program: torch.export.ExportedProgram, size: torch.SymInt) -> Any:
    symbol = size.node.expr
    if not symbol.is_Symbol:
        return torch.export.Dim.AUTO
    known = program.range_constraints[symbol]
    # A lower end of 2 is what tracing assumes by itself, and then the graph may be wrong for 1.
    high = int(known.upper) if known.upper.is_Integer else None
    return torch.export.Dim(symbol.name, min=int(known.lower), max=high)
