"""Composites for the layers that targets often have whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from ..graph import Attribute, Op, Value
from ..sizes import product
from ..traits import Trait
from ..types import TensorType
from . import elementwise as e
from .checks import axis_of, like_first, same_shape
from .matrix import matmul
from .reductions import Axes, reduce_max, reduce_mean, reduce_sum
from .shape import along, convert, reshape, swap_axes


def _layer(
    name: str,
    body: Callable[..., Value],
    infer: Callable[..., TensorType] = like_first,
    *,
    signature: str,
    doc: str,
    traits: Collection[Trait] = (),
) -> Op:
    def expand(*operands: Value, **attrs: Attribute) -> Value:
        dtype = operands[0].dtype
        return convert(body(*(convert(operand, dtype.accumulator) for operand in operands), **attrs), dtype)

    return Op(name, infer, expand=expand, signature=signature, traits={Trait.COMPOSITE, *traits}, doc=doc)


def _gelu(x: Value, approximate: bool) -> Value:
    if approximate:
        return x * 0.5 * (e.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (e.erf(x * math.sqrt(0.5)) + 1)


def _softmax(x: Value, axis: int) -> Value:
    weights = e.exp(x - reduce_max(x, axis, keepdims=True))
    return weights / reduce_sum(weights, axis, keepdims=True)


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = x - reduce_max(x, axis, keepdims=True)
    return shifted - e.log(reduce_sum(e.exp(shifted), axis, keepdims=True))


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, with the reduced axes kept."""
    mean = reduce_mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, reduce_mean(centred * centred, axes, keepdims=True)


def _layer_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    mean, variance = moments(x, range(x.rank - scale.rank, x.rank))
    return (x - mean) * e.rsqrt(variance + epsilon) * scale + bias


def _batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    gain = scale * e.rsqrt(variance + epsilon)
    return (x - along(mean, 1, x.rank)) * along(gain, 1, x.rank) + along(bias, 1, x.rank)


def by_group(x: Value, groups: int) -> Value:
    """[batch, channels, *spatial] as [batch, groups, elements]."""
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))


def _group_norm(x: Value, scale: Value, bias: Value, groups: int, epsilon: float) -> Value:
    mean, variance = moments(by_group(x, groups), 2)
    unit = reshape((by_group(x, groups) - mean) * e.rsqrt(variance + epsilon), x.shape)
    return unit * along(scale, 1, x.rank) + along(bias, 1, x.rank)


def masked_softmax(scores: Value, axis: int = -1) -> Value:
    """A softmax that gives zeros where every score is minus infinity."""
    hidden = e.eq(reduce_max(scores, axis, keepdims=True), -math.inf)
    return e.select(hidden, 0, softmax(scores, axis))


def attention_scores(query: Value, key: Value, bias: Value | None, scale: float) -> Value:
    scores = matmul(query, swap_axes(key)) * scale
    return scores if bias is None else scores + bias


def _attention(query: Value, key: Value, value: Value, bias: Value | None = None, *, scale: float) -> Value:
    return matmul(masked_softmax(attention_scores(query, key, bias, scale)), value)


def _attention_type(
    query: TensorType, key: TensorType, value: TensorType, *bias: TensorType, scale: float
) -> TensorType:
    like_first(query, key, value, *bias)
    same_shape(query.shape[:-2] + query.shape[-1:], key.shape[:-2] + key.shape[-1:])
    same_shape(key.shape[:-1], value.shape[:-1])
    return TensorType(query.shape[:-1] + value.shape[-1:], query.dtype)


GELU = _layer(
    "gelu",
    _gelu,
    signature="x, *, approximate",
    traits={Trait.ELEMENTWISE},
    doc="x times the normal distribution function of x, or the tanh approximation of that.",
)
SOFTMAX = _layer(
    "softmax", _softmax, signature="x, *, axis", doc="exp(x), scaled to sum to 1 along the axis."
)
LOG_SOFTMAX = _layer(
    "log_softmax", _log_softmax, signature="x, *, axis", doc="The logarithm of the softmax along the axis."
)
LAYER_NORM = _layer(
    "layer_norm",
    _layer_norm,
    signature="x, scale, bias, *, epsilon",
    traits={Trait.ROW_WISE},
    doc="Normalises over the trailing axes that the scale has, then scales and adds the bias.",
)
BATCH_NORM = _layer(
    "batch_norm",
    _batch_norm,
    signature="x, scale, bias, mean, variance, *, epsilon",
    traits={Trait.ROW_WISE},
    doc="Normalises with given statistics, one for each index of axis 1, then scales and adds the bias.",
)
GROUP_NORM = _layer(
    "group_norm",
    _group_norm,
    signature="x, scale, bias, *, groups, epsilon",
    traits={Trait.SHORTHAND},
    doc="Normalises each group of channels (axis 1) of each sample, then scales and shifts each channel.",
)
ATTENTION = _layer(
    "attention",
    _attention,
    _attention_type,
    signature="query, key, value, bias=None, *, scale",
    doc="Scaled dot-product attention over [batch, heads, length, features]. The bias broadcasts to the"
    " scores. A fully masked row gives zeros.",
)


def gelu(x: Value, approximate: bool = False) -> Value:
    return GELU(x, approximate=approximate)


def softmax(x: Value, axis: int) -> Value:
    return SOFTMAX(x, axis=axis_of(axis, x.rank))


def log_softmax(x: Value, axis: int) -> Value:
    return LOG_SOFTMAX(x, axis=axis_of(axis, x.rank))


def layer_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    return LAYER_NORM(x, scale, bias, epsilon=epsilon)


def batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    return BATCH_NORM(x, scale, bias, mean, variance, epsilon=epsilon)


def group_norm(x: Value, scale: Value, bias: Value, groups: int, epsilon: float) -> Value:
    return GROUP_NORM(x, scale, bias, groups=groups, epsilon=epsilon)


def attention(query: Value, key: Value, value: Value, bias: Value | None, scale: float) -> Value:
    return ATTENTION(query, key, value, *(() if bias is None else (bias,)), scale=scale)
