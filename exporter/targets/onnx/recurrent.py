"""The rule for recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from exporter import ir, passes
from exporter.ir import Value
from exporter.passes.folding import known_value, splat_of

from .builder import Builder, Tensor
from .departures import NAN_IN_RECURRENCES
from .emitter import emit_graph
from .facts import may_be_empty
from .movement import reshaped
from .table import SINGLE, rule

# For each kind: ONNX's operator, and which of PyTorch's gates stands at each of ONNX's places.
_KINDS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "tanh": ("RNN", (0,)),
    "relu": ("RNN", (0,)),
}


def _packed(*weights: Value, gates: Sequence[int]) -> list[Value]:
    """ONNX's W, R and B from PyTorch's four weights of each direction."""

    def reordered(weight: Value) -> Value:
        width = weight.shape[0] // len(gates)
        return ir.concat([weight[gate * width : (gate + 1) * width] for gate in gates], 0)

    inputs, hiddens, *biases = (ir.stack([reordered(each) for each in weights[at::4]], 0) for at in range(4))
    return [inputs, hiddens, ir.concat(biases, 1)]


def _weights(b: Builder, tensors: Sequence[Tensor], gates: Sequence[int]) -> list[Tensor]:
    values, node, dtype, facts, lookup = b.node.inputs[3:], b.node, b.dtype, b.facts, b.tensor_of
    types = [ir.TensorType(value.shape, dtype) for value in values]
    packing = passes.optimize(ir.build(functools.partial(_packed, gates=gates), types, ir.Scope()))
    known = [array for tensor in tensors if (array := b.module.initializers.get(tensor)) is not None]
    if len(known) == len(tensors):
        return [b.module.constant(array) for array in ir.interpret(packing, known)]
    metadata, packed = b.metadata, emit_graph(b, packing, tensors)
    b.node, b.dtype, b.facts, b.metadata, b.tensor_of = node, dtype, facts, metadata, lookup
    return packed


def _is_plain_layer(node: ir.Node) -> bool:
    if may_be_empty(*node.inputs[0].shape, *node.inputs[1].shape):
        return False
    weights = map(known_value, node.inputs[3:])
    return (
        all(array is not None and np.isfinite(array).all() for array in weights)
        or not NAN_IN_RECURRENCES.applies()
    )


def _with_nan(
    b: Builder, results: Sequence[Tensor], x: Tensor, starts: Sequence[Tensor | None]
) -> list[Tensor]:
    """A NaN in a step's input reaches all features of that step and of every later one."""
    magnitudes = b.Unsqueeze(b.reduce("ReduceL1", x, [2], keepdims=True), [1])
    sides = [b.CumSum(magnitudes, b.size(0), reverse=side) for side in range(int(b.node.inputs[1].shape[0]))]
    sums = [sides[0] if len(sides) == 1 else b.Concat(*sides, axis=1), b.reduce("ReduceSum", magnitudes, [0])]
    for start in starts:
        if start is not None:
            first = b.reduce("ReduceL1", start, [2], keepdims=True)
            sums = [b.Add(total, first) for total in sums]
    pairs = zip(results, [*sums, sums[1]], strict=False)
    return [b.Where(b.shared("Equal", total, total), result, total) for result, total in pairs]


@rule("recurrent_layer", "LSTM", SINGLE, when=_is_plain_layer)
def _layer(b: Builder, x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor, kind: str) -> list[Tensor]:
    (op_type, gates), (directions, _, width) = _KINDS[kind], b.node.inputs[1].shape
    attributes: dict[str, object] = {"hidden_size": width}
    attributes |= {"direction": "bidirectional"} if directions == 2 else {}
    attributes |= {"linear_before_reset": 1} if kind == "gru" else {}
    attributes |= {"activations": ["Relu"] * int(directions)} if kind == "relu" else {}
    given = zip((hidden, cell) if kind == "lstm" else (hidden,), b.node.inputs[1:], strict=False)
    starts = [None if splat_of(value) == 0 else tensor for tensor, value in given]
    operands = [x, *_weights(b, weights, gates), None, *starts]
    while operands[-1] is None:
        operands.pop()
    states, *finals = b.add(op_type, operands, attributes, results=1 + len(starts))
    if NAN_IN_RECURRENCES.applies():
        states, *finals = _with_nan(b, [states, *finals], x, starts)
    if directions == 1:
        states = b.Squeeze(states, [1])
    else:
        shape = b.node.outputs[0].shape
        states = reshaped(b, b.Transpose(states, perm=(0, 2, 1, 3)), shape[:2], shape)
    return [states, *finals, cell][:3]
