"""Rules for matrix products, softmax and attention."""

from __future__ import annotations

import math

from exporter import ir
from exporter.passes.folding import splat_of

from .builder import Builder, Tensor
from .departures import MASKED_ROWS, TRANSPOSED_BATCHES
from .facts import may_be_empty
from .table import AT_MOST_SINGLE, SINGLE, WIDE, rule
from .transformers import CAPPED_ATTENTION, ROTARY


def _untransposed(matrix: Tensor) -> tuple[Tensor, bool]:
    source = matrix.producer()
    operand = source.inputs[0] if source and source.op_type == "Transpose" else None
    return (matrix, False) if operand is None else (operand, True)


def _gemm(b: Builder, left: Tensor, right: Tensor, *bias: Tensor, transposed: bool = False) -> Tensor:
    (left, flip_left), (right, flip_right) = _untransposed(left), _untransposed(right)
    if not (bias or flip_left or flip_right != transposed):
        return b.MatMul(left, right)
    return b.Gemm(left, right, *bias, transA=int(flip_left), transB=int(flip_right != transposed))


def _moves_first_axis(operand: Tensor) -> bool:
    source = operand.producer()
    while source and source.op_type == "Cast" and source.inputs[0]:
        source = source.inputs[0].producer()
    order = source.attributes.get_ints("perm") if source and source.op_type == "Transpose" else None
    return order is not None and len(order) > 2 and order[0] != 0


def _product(b: Builder, *operands: Tensor) -> Tensor:
    rank = b.node.output.rank
    missing = [rank - len(operand.shape or ()) for operand in operands]
    if (
        b.dtype.is_half
        and any(missing)
        and any(map(_moves_first_axis, operands))
        and TRANSPOSED_BATCHES.applies()
    ):
        pairs = zip(operands, missing, strict=True)
        operands = tuple(b.Unsqueeze(operand, range(count)) if count else operand for operand, count in pairs)
    return b.MatMul(*operands)


@rule("matmul", "MatMul", WIDE, broadcasts=True)
def _matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return _gemm(b, left, right) if b.node.output.rank == 2 and b.dtype.is_float else _product(b, left, right)


@rule("linear", "MatMul", when=lambda node: node.output.dtype.is_float)
def _linear(b: Builder, x: Tensor, weight: Tensor, *bias: Tensor, transposed: bool) -> Tensor:
    if b.node.output.rank == 2:
        return _gemm(b, x, weight, *bias, transposed=transposed)
    product = _product(b, x, b.shared("Transpose", weight, perm=(1, 0)) if transposed else weight)
    return b.Add(product, *bias) if bias else product


rule("softmax", "Softmax")(lambda b, x, axis: b.Softmax(x, axis=axis))
rule("log_softmax", "LogSoftmax", SINGLE)(lambda b, x, axis: b.LogSoftmax(x, axis=axis))


def _is_plain_attention(node: ir.Node) -> bool:
    sizes = (size for value in node.inputs for size in value.shape)
    return node.output.rank == 4 and not may_be_empty(*sizes) and not MASKED_ROWS.applies()


def _unshared(value: ir.Value) -> ir.Value:
    """Keys or values before each of their heads was repeated for a group of queries."""
    merged = value.made_by("reshape")
    copies = merged and merged.inputs[0].made_by("broadcast")
    split = copies and copies.inputs[0].made_by("reshape")
    if not (copies and split and copies.output.rank == 5):
        return value
    (source,), (batch, heads, _, *rest) = split.inputs, copies.output.shape
    is_grouped = source.shape == (batch, heads, *rest) and split.output.shape == (batch, heads, 1, *rest)
    return source if is_grouped and value.shape[:1] + value.shape[2:] == (batch, *rest) else value


def _mask(b: Builder, bias: ir.Value) -> Tensor:
    """A mask of 0 and -inf goes in as the truth values that it was made from."""
    repeated = bias.made_by("broadcast")
    mask = repeated.inputs[0] if repeated else bias
    choice = mask.made_by("select")
    if choice and [splat_of(side) for side in choice.inputs[1:]] == [0, -math.inf]:
        mask = choice.inputs[0]
    lengths = (b.node.inputs[0].shape[2], b.node.inputs[1].shape[2])
    # ONNX pads a short last axis, and does not broadcast it.
    return (
        b.tensor_of(mask)
        if mask.shape[-2:] == lengths
        else b.shared("Expand", b.tensor_of(mask), b.sizes(lengths))
    )


@rule(CAPPED_ATTENTION.name, "Attention", dtypes=AT_MOST_SINGLE, when=_is_plain_attention)
@rule("attention", "Attention", dtypes=AT_MOST_SINGLE, when=_is_plain_attention)
def _attention(
    b: Builder, query: Tensor, key: Tensor, value: Tensor, *bias: Tensor, **numbers: float
) -> Tensor:
    sources = [_unshared(operand) for operand in b.node.inputs[1:3]]
    if sources[0].shape[1] == sources[1].shape[1]:
        key, value = map(b.tensor_of, sources)
    return b.Attention(query, key, value, *(_mask(b, mask) for mask in b.node.inputs[3:]), **numbers)


rule(ROTARY.name, "RotaryEmbedding")(
    lambda b, *operands, interleaved: b.RotaryEmbedding(*operands, interleaved=int(interleaved))
)
