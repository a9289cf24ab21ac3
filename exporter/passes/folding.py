"""Computes at export time what does not depend on the inputs."""

from __future__ import annotations

import numpy as np

from exporter import ir
from exporter.ir import Trait

from .rewrite import Rewritten
from .stored import STORED

# A folded result may be larger than its operands only up to this many elements.
LARGEST_GROWN_CONSTANT = 256
_NEVER_FOLDED = ir.op_names("constant", "broadcast", "dequantize")


def constant_of(value: ir.Value) -> np.ndarray | None:
    """The elements of a constant, or of a broadcast one, as a read-only array."""
    if node := value.made_by("constant"):
        return node.attrs["value"]
    if (node := value.made_by("broadcast")) and value.type.is_static:
        source = constant_of(node.inputs[0])
        return None if source is None else np.broadcast_to(source, [int(size) for size in value.shape])
    return None


def splat_of(value: ir.Value) -> float | None:
    """The one number that fills a value, or None."""
    if node := value.made_by("broadcast"):
        return splat_of(node.inputs[0])
    if (node := value.made_by("constant")) and node.attrs["value"].size == 1:
        return node.attrs["value"].item()
    return None


def known_value(value: ir.Value) -> np.ndarray | None:
    """The elements of a value that depends on no input, however large the steps to it are."""
    ordered: dict[ir.Node, None] = {}
    pending = [value]
    while pending:
        node = pending[-1].node
        if node is None or node.regions or node.has(Trait.HAS_EFFECTS) or node.symbolic_sizes():
            return None
        if missing := [operand for operand in node.inputs if operand.node not in ordered]:
            pending += missing
        else:
            ordered[node] = None
            pending.pop()
    with np.errstate(all="ignore"):
        return ir.interpret(ir.Graph(nodes=list(ordered), outputs=[value]), [])[0]


def _stored_size(value: ir.Value) -> int:
    node = value.made_by("broadcast")
    return _stored_size(node.inputs[0]) if node else int(value.numel)


def fold(node: ir.Node) -> Rewritten:
    """A rewrite rule: the node's results as constants, or None."""
    if node.op.name in _NEVER_FOLDED or node.op is STORED or Trait.HAS_EFFECTS in node.op.traits:
        return None
    if node.regions and node.can_fail:
        return None
    if all(0 in value.shape and value.type.is_static for value in node.outputs):
        return [
            ir.constant(np.zeros([int(size) for size in value.shape], value.dtype.numpy))
            for value in node.outputs
        ]
    if node.is_a("in_range") and node.symbolic_sizes():  # Comparing with a size would record a guard.
        return None
    if node.is_a("size") or node.regions or not all(value.type.is_static for value in node.outputs):
        return None
    operands = []
    for value in node.inputs:
        if (array := constant_of(value)) is None:
            return None
        operands.append(array)
    limit = max(LARGEST_GROWN_CONSTANT, sum(map(_stored_size, node.inputs)))
    if any(value.numel > limit for value in node.outputs):
        return None
    try:
        with np.errstate(all="ignore"):
            results = ir.evaluate(node, operands, {})
    except (IndexError, ir.CheckFailure, ir.Inexpressible):
        return None  # The operands are invalid, or there is a dynamic size among the attributes.
    return [compact(result) for result in results]


def compact(array: np.ndarray) -> ir.Value:
    """A constant, stored once along each axis that it does not vary on."""
    shape = array.shape
    bits = array.view(f"u{array.itemsize}")
    for axis, size in enumerate(shape):
        if size > 1 and (bits == bits.take([0], axis)).all():
            bits = bits.take([0], axis)
    stored = np.array(bits.reshape(()) if bits.size == 1 and bits.shape != shape else bits, order="C")
    return ir.broadcast(ir.constant(stored.view(array.dtype)), shape)
