"""Computes without empty tensors. Only unused empty constants remain."""

from __future__ import annotations

import math

import numpy as np

from exporter import ir
from exporter.ir import Trait

from ..rewrite import Rewritten


def has_empty_tensor(node: ir.Node) -> bool:
    return not node.is_a("constant") and any(0 in value.shape for value in (*node.inputs, *node.outputs))


def without_empty_tensors(node: ir.Node) -> Rewritten:
    """A rewrite rule for a node with an empty tensor. None leaves a composite or a loop to its expansion."""
    if all(0 in value.shape for value in node.outputs):
        return [
            ir.constant(np.zeros([int(n) for n in value.shape], value.dtype.numpy)) for value in node.outputs
        ]
    result = node.outputs[0]
    if node.has(Trait.WRITES):
        return node.inputs[0]
    if node.is_a("concat"):
        return ir.concat(node.inputs, node.attrs["axis"])
    if node.is_a("reduce_mean"):
        return ir.full_like(result, math.nan)
    if node.has(Trait.REDUCTION):
        return ir.full_like(result, result.dtype.identity(node.op.combine))
    if node.is_a("pad"):
        return ir.full_like(result, node.inputs[-1])
    # An empty sum is zero, and no index into an empty axis is in range.
    return ir.full_like(result, 0) if node.is_a("matmul", "take", "gather") else None
