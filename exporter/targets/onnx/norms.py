"""Rules for normalisation."""

from __future__ import annotations

from .builder import Builder, Tensor
from .facts import has_elements, may_be_empty
from .table import AT_MOST_SINGLE, rule
from .transformers import RMS_NORM

# The GroupNormalization of opsets 18 to 20 has one scale for each group, and is deprecated.
_GROUP_NORM_OPSET = 21


@rule(
    "layer_norm",
    "LayerNormalization",
    dtypes=AT_MOST_SINGLE,
    when=lambda node: has_elements(node) and node.inputs[1].rank > 0,
)
def _layer_norm(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return b.LayerNormalization(x, scale, bias, axis=-b.node.inputs[1].rank, epsilon=float(epsilon))


@rule(RMS_NORM.name, "RMSNormalization", dtypes=AT_MOST_SINGLE, when=has_elements)
def _rms_norm(b: Builder, x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    return b.RMSNormalization(x, scale, axis=-b.node.inputs[1].rank, epsilon=float(epsilon))


@rule("batch_norm", "BatchNormalization", dtypes=AT_MOST_SINGLE, when=has_elements)
def _batch_norm(b: Builder, *operands: Tensor, epsilon: float) -> Tensor:
    return b.BatchNormalization(*operands, epsilon=float(epsilon))


@rule(
    "group_norm",
    "GroupNormalization",
    dtypes=AT_MOST_SINGLE,
    since=lambda node: _GROUP_NORM_OPSET,
    when=lambda node: not may_be_empty(*node.output.shape) and node.output.rank > 2,
)
def _group_norm(b: Builder, *operands: Tensor, groups: int, epsilon: float) -> Tensor:
    return b.GroupNormalization(*operands, num_groups=groups, epsilon=float(epsilon))
