"""Faults to plant. Each keeps every type and shape, so that only the values can give it away.

with FAULTS["gelu-tanh-for-erf"].planted():
    program = exporter.export(model, inputs)
"""

from __future__ import annotations

from typing import Any

import numpy as np

from exporter import ir

from .planting import Fault, in_lowering, in_onnx, in_pass, in_simplification, in_stablehlo


def _first(results: Any, change: Any, position: int = 0) -> Any:
    """The results with one of them changed."""
    if results is NotImplemented or results[position] is None:
        return results
    return [change(result) if index == position else result for index, result in enumerate(results)]


def _shifted(padding: Any) -> Any:
    """One element of the last axis' padding goes to the other end."""
    *others, (low, high) = padding
    return (*others, (low - 1, high + 1)) if isinstance(low, int) and low > 0 else padding


def _through(dtype: ir.DType, x: ir.Value) -> ir.Value:
    return ir.convert(ir.convert(x, dtype), x.dtype)


def _last_position(rule: Any, a: Any) -> Any:
    if a.dim is None or not a.self.rank:
        return rule()
    return ir.constant(a.self.shape[a.dim] - 1, ir.DType.I64) - rule(self=ir.reverse(a.self, [a.dim]))


def _round_half_away(rule: Any, a: Any) -> Any:
    x = a.self
    return ir.trunc(x + ir.select(x < 0, ir.full_like(x, -0.5), 0.5)) if x.dtype.is_float else rule()


def _transposes_in_wrong_order(rule: Any, a: Any) -> Any:
    if inner := a.x.made_by("transpose"):
        order = [a.node.attrs["permutation"][axis] for axis in inner.attrs["permutation"]]
        return ir.reshape(ir.transpose(inner.inputs[0], order), a.node.output.shape)
    return rule()


def _drop_round_trip(rule: Any, a: Any) -> Any:
    inner = a.x.made_by("convert")
    return ir.convert(inner.inputs[0], a.node.output.dtype) if inner else rule()


def _drop_negation(rule: Any, a: Any) -> Any:
    inner = a.x.made_by("not")
    return ir.select(inner.inputs[0], a.y, a.z) if inner else rule()


def _is_splat(value: ir.Value, number: float) -> bool:
    from exporter.passes.folding import splat_of

    return bool(splat_of(value) == number)


def _round_constant(rule: Any, a: Any) -> Any:
    return rule(x=a.x.astype(np.float16).astype(a.x.dtype)) if a.x.dtype == np.float32 else rule()


def _emit_as(name: str) -> Any:
    return lambda rule, a: a.e.op(name, a.node.output, a.x)


_LOWERINGS = [
    in_lowering("gelu-tanh-for-erf", "gelu", lambda rule, a: rule(approximate="tanh")),
    in_lowering("layer-norm-epsilon", "native_layer_norm", lambda rule, a: rule(eps=1e-6)),
    in_lowering("group-norm-epsilon-doubled", "native_group_norm", lambda rule, a: rule(eps=2 * a.eps)),
    in_lowering(
        "batch-norm-momentum-fixed", "_native_batch_norm_legit_functional", lambda rule, a: rule(momentum=0.1)
    ),
    in_lowering("variance-biased", "var.correction var_mean.correction", lambda rule, a: rule(correction=0)),
    in_lowering("add-ignores-alpha", "add.Tensor sub.Tensor", lambda rule, a: rule(alpha=1)),
    in_lowering("addmm-ignores-beta", "addmm.default baddbmm.default", lambda rule, a: rule(beta=1)),
    in_lowering(
        "floor-division-truncates",
        "div.Tensor_mode",
        lambda rule, a: rule(rounding_mode=a.rounding_mode and "trunc"),
    ),
    in_lowering(
        "remainder-sign-of-dividend",
        "remainder.Tensor",
        lambda rule, a: ir.rem(*(ir.as_value(operand, a.out.dtype) for operand in (a.self, a.other))),
    ),
    in_lowering("round-half-away", "round.default", _round_half_away),
    in_lowering("argmax-last-on-ties", "argmax argmin", _last_position),
    in_lowering("tril-off-by-one", "tril", lambda rule, a: rule(diagonal=a.diagonal - 1)),
    in_lowering("pad-ignores-value", "constant_pad_nd", lambda rule, a: rule(value=0)),
    in_lowering("index-put-overwrites", "index_put.default", lambda rule, a: rule(accumulate=False)),
    in_lowering(
        "attention-not-causal",
        "_scaled_dot_product_flash_attention_for_cpu",
        lambda rule, a: rule(is_causal=False),
    ),
    in_lowering(
        "average-pool-counts-padding", "avg_pool2d avg_pool3d", lambda rule, a: rule(count_include_pad=True)
    ),
    in_lowering(
        "matmul-in-bfloat16",
        "mm bmm",
        lambda rule, a: rule(self=_through(ir.DType.BF16, a.self)) if a.self.dtype.is_float else rule(),
    ),
    in_lowering("log1p-as-log", "log1p", lambda rule, a: ir.log(ir.convert(a.self, a.out.dtype) + 1.0001)),
    in_lowering(
        "maximum-drops-nan",
        "maximum minimum",
        lambda rule, a: ir.select(ir.is_nan(result := rule()), ir.convert(a.self, result.dtype), result),
    ),
    in_lowering(
        "cumsum-from-the-end",
        "cumsum",
        lambda rule, a: rule(self=ir.reverse(a.self, [a.dim])) if a.self.rank else rule(),
    ),
]

_GRADIENTS = [
    in_lowering("gelu-gradient-tanh-for-erf", "gelu_backward", lambda rule, a: rule(approximate="tanh")),
    in_lowering(
        "relu-gradient-passes-at-zero",
        "threshold_backward",
        lambda rule, a: ir.select(a.self < a.threshold, 0, a.grad_output),
    ),
    in_lowering("tanh-gradient-slightly-large", "tanh_backward", lambda rule, a: rule() * 1.001),
    in_lowering(
        "silu-gradient-lacks-a-term", "silu_backward", lambda rule, a: a.grad_output * ir.logistic(a.self)
    ),
    in_lowering("softmax-gradient-last-axis", "_softmax_backward_data", lambda rule, a: rule(dim=-1)),
    in_lowering(
        "embedding-gradient-of-padding", "embedding_dense_backward", lambda rule, a: rule(padding_idx=-1)
    ),
    in_lowering(
        "convolution-bias-gradient-halved",
        "convolution_backward",
        lambda rule, a: _first(rule(), lambda gradient: gradient * 0.5, 2),
    ),
    in_lowering(
        "convolution-gradient-unflipped",
        "convolution_backward",
        lambda rule, a: rule(weight=ir.reverse(a.weight, [-1])),
    ),
    in_lowering(
        "layer-norm-gradient-ignores-weight",
        "native_layer_norm_backward",
        lambda rule, a: rule() if a.weight is None else rule(weight=ir.full_like(a.weight, 1)),
    ),
    in_lowering(
        "batch-norm-gradient-as-in-evaluation",
        "native_batch_norm_backward",
        lambda rule, a: rule() if a.running_mean is None else rule(train=False),
    ),
    in_lowering("select-gradient-at-the-start", "select_backward", lambda rule, a: rule(index=0)),
]

_PASSES = [
    in_simplification("zero-minus-x-is-x", "sub", lambda rule, a: a.y if _is_splat(a.x, 0) else rule()),
    in_simplification("one-over-x-is-x", "div", lambda rule, a: a.y if _is_splat(a.x, 1) else rule()),
    in_simplification("transposes-merged-backwards", "transpose", _transposes_in_wrong_order),
    in_simplification("narrowing-cast-dropped", "convert", _drop_round_trip),
    in_simplification("select-drops-negation", "select", _drop_negation),
    in_simplification(
        "short-reversal-dropped",
        "reverse",
        lambda rule, a: a.x if all(a.x.shape[axis] == 2 for axis in a.node.attrs["axes"]) else rule(),
    ),
    in_pass("constants-folded-in-float16", "passes.folding.compact", _round_constant),
    in_pass(
        "merging-confuses-close-constants",
        "passes.common_subexpressions._attr_key",
        lambda rule, a: (
            rule(x=np.asarray(a.x.round(1))) if getattr(a.x, "dtype", 0) == np.float32 else rule()
        ),
    ),
]

_EMITTERS = [
    in_stablehlo(
        "stablehlo-convolution-padding-off-by-one",
        "convolution",
        lambda rule, a: rule(padding=_shifted(a.padding)),
    ),
    in_stablehlo(
        "stablehlo-window-padding-off-by-one",
        "reduce_window",
        lambda rule, a: rule(padding=_shifted(a.padding)),
    ),
    in_stablehlo("stablehlo-round-half-away", "round", _emit_as("round_nearest_afz")),
    in_stablehlo("stablehlo-ceil-as-floor", "ceil", _emit_as("floor")),
    in_stablehlo("stablehlo-ge-as-gt", "ge", lambda rule, a: a.e.compare("GT", a.node.output, a.x, a.y)),
    in_stablehlo(
        "stablehlo-logical-shift",
        "shift_right",
        lambda rule, a: a.e.op("shift_right_logical", a.node.output, a.x, a.y),
    ),
    in_stablehlo("stablehlo-scatter-overwrites", "scatter", lambda rule, a: rule(combine="set")),
    in_stablehlo("stablehlo-sort-always-ascends", "sort", lambda rule, a: rule(descending=False)),
    in_stablehlo("stablehlo-reverse-first-axis-only", "reverse", lambda rule, a: rule(axes=a.axes[:1])),
    in_onnx("onnx-layer-norm-default-epsilon", "layer_norm", lambda rule, a: rule(epsilon=1e-5)),
    in_onnx("onnx-gelu-never-approximate", "gelu", lambda rule, a: rule(approximate=False)),
    in_onnx("onnx-softmax-default-axis", "softmax", lambda rule, a: rule(axis=-1)),
    in_onnx("onnx-convolution-padding-off-by-one", "conv", lambda rule, a: rule(padding=_shifted(a.padding))),
    in_onnx("onnx-pad-ends-swapped", "pad", lambda rule, a: rule(low=a.high, high=a.low)),
]

FAULTS: dict[str, Fault] = {fault.name: fault for fault in (*_LOWERINGS, *_GRADIENTS, *_PASSES, *_EMITTERS)}
