"""Rewrites an ONNX module with operators that the exporter never writes, but that other producers do.

Each rule replaces one node by others that give the same result, so eager PyTorch still judges the module.
Rules see only float32 data of a static, non-empty shape. They are meant for finite data.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exporter.artifact.contents import Artifact
from exporter.modules.onnx import tensor_types

# Given the rewriter, the node's operands, and its attributes as keywords: the result, or None to decline.
Rule = Callable[..., "str | list[str] | None"]
_RULES: dict[str, list[Rule]] = defaultdict(list)
_OLDEST_OPSET = 18  # Reductions take their axes as an operand from here on.


def _synonym(operator: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES[operator].append(rule)
        return rule

    return register


class _Rewriter:
    """`g.Add(x, y)` adds a node. An operand that is not a value's name becomes a Constant node."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._types = tensor_types(graph)
        self._makers = {name: node for node in graph.node for name in node.output}
        self._stored = {each.name: each for each in graph.initializer if not each.external_data}
        self._names = (f"synonym_{number}" for number in itertools.count())
        self._uses: Counter[str] = Counter()
        self._added: list[onnx.NodeProto] = []
        self.result: tuple[int, ...] = ()  # The shape of the first result of the node in hand.

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*operands: Any, **attributes: Any) -> str:
            inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
            name = next(self._names)
            self._added.append(helper.make_node(operator, inputs, [name], name, **attributes))
            return name

        return add

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        return self.Constant(
            value=numpy_helper.from_array(array.astype("f4") if array.dtype == float else array)
        )

    def shape(self, name: str) -> Any:
        return self._types[name].shape

    def constant(self, name: str) -> Any:
        return numpy_helper.to_array(self._stored[name]) if name in self._stored else None

    def made_by(self, name: str, operator: str) -> Any:
        node = self._makers.get(name)
        return node if node and node.op_type == operator and self._applies_to(node) else None

    def reshape(self, x: str, shape: Any) -> str:
        return self.Reshape(x, np.array(shape, np.int64))

    def _applies_to(self, node: onnx.NodeProto) -> bool:
        types = [self._types.get(name) for name in (*node.input, *node.output) if name]
        is_known = all(each and each.shape is not None and all(each.shape) for each in types)
        return is_known and not node.domain and any(each and each.dtype == "float32" for each in types)

    def rewritten(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """An operator's rules take turns, so that one module has several of them."""
        if not (rules := _RULES.get(node.op_type)) or not self._applies_to(node):
            return [node]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.result = self.shape(node.output[0])
        for rule in sorted(rules, key=lambda each: self._uses[each.__name__]):
            self._added = []
            if results := rule(self, *node.input, **attributes):
                self._uses[rule.__name__] += 1
                return self._in_place_of(node, [results] if isinstance(results, str) else results)
        return [node]

    def _in_place_of(self, node: onnx.NodeProto, results: list[str]) -> list[onnx.NodeProto]:
        if len(results) != len(node.output):
            return [node]
        names = dict(zip(results, node.output, strict=True))
        for added in self._added:
            added.output[0] = names.get(added.output[0], added.output[0])
            added.metadata_props.extend(node.metadata_props)
        return self._added


def with_synonyms(artifact: Artifact) -> Artifact:
    module = artifact.manifest.module
    model = onnx.load_from_string(artifact.read(module))
    if next(each.version for each in model.opset_import if not each.domain) < _OLDEST_OPSET:
        return artifact
    rewriter = _Rewriter(onnx.shape_inference.infer_shapes(model).graph)
    nodes = [each for node in model.graph.node for each in rewriter.rewritten(node)]
    rewritten = onnx.ModelProto.FromString(model.SerializeToString())
    del rewritten.graph.node[:]
    rewritten.graph.node.extend(nodes)
    onnx.shape_inference.infer_shapes(rewritten, check_type=True, strict_mode=True)
    files = {module: rewritten.SerializeToString(), "model.onnxtxt": onnx.printer.to_text(rewritten).encode()}
    return dataclasses.replace(artifact, files={**artifact.files, **files})


@_synonym("Add")
def _sum(g: _Rewriter, a: str, b: str) -> str:
    return g.Sum(*inner.input, b) if (inner := g.made_by(a, "Add")) else g.Sum(a, b)


@_synonym("Add")
def _mean(g: _Rewriter, a: str, b: str) -> str:
    return g.Mul(g.Mean(a, b), 2.0)


@_synonym("Relu")
def _thresholded(g: _Rewriter, x: str) -> str:
    return g.ThresholdedRelu(x, alpha=0.0)


@_synonym("Cast")
def _cast_like(g: _Rewriter, x: str, to: int) -> str | None:
    return g.CastLike(x, np.zeros(1, "f4")) if to == onnx.TensorProto.FLOAT else None


@_synonym("Reshape")
def _flatten(g: _Rewriter, x: str, _: str, **unused: int) -> str | None:
    shape = g.shape(x)
    axes = [at for at in range(len(shape) + 1) if g.result == (math.prod(shape[:at]), math.prod(shape[at:]))]
    return g.Flatten(x, axis=axes[0]) if axes and shape else None


@_synonym("Expand")
def _tile(g: _Rewriter, x: str, _: str) -> str | None:
    return g.Tile(x, np.floor_divide(g.result, g.shape(x))) if len(g.shape(x)) == len(g.result) > 0 else None


@_synonym("Gather")
def _gather_nd(g: _Rewriter, x: str, indices: str, axis: int = 0) -> str | None:
    return None if axis else g.GatherND(x, g.Unsqueeze(g.Cast(indices, to=onnx.TensorProto.INT64), [-1]))


@_synonym("GatherElements")
def _likelihood(g: _Rewriter, x: str, indices: str, axis: int = 0) -> str | None:
    shape = g.shape(x)
    if axis != 1 or g.result != (shape[0], 1, *shape[2:]):
        return None
    return g.Unsqueeze(g.Neg(g.NegativeLogLikelihoodLoss(x, g.Squeeze(indices, [1]), reduction="none")), [1])


@_synonym("MatMul")
def _einsum(g: _Rewriter, a: str, b: str) -> str | None:
    left, right = g.shape(a), g.shape(b)
    is_plain = min(len(left), len(right)) > 1 and left[:-2] == right[:-2]
    return g.Einsum(a, b, equation="...ij,...jk->...ik") if is_plain else None


@_synonym("Concat")
def _from_sequence(g: _Rewriter, *parts: str, axis: int) -> str:
    return g.ConcatFromSequence(g.SequenceConstruct(*parts), axis=axis)


@_synonym("Split")
def _to_sequence(g: _Rewriter, x: str, sizes: str, axis: int = 0) -> list[str] | None:
    if g.constant(sizes) is None:
        return None
    sequence = g.SplitToSequence(x, sizes, axis=axis)
    return [g.SequenceAt(sequence, at) for at in range(g.shape(sizes)[0])]


def _only_axis(g: _Rewriter, x: str, *bounds: str) -> tuple[int, range] | None:
    """The axis of a Slice that cuts just one, and the positions that it keeps."""
    values = [g.constant(each) for each in bounds]
    if len(values) < 3 or any(each is None or each.size != 1 for each in values):
        return None
    start, end, axis, step = [each.item() for each in values] + [1] * (4 - len(values))
    return axis % len(g.shape(x)), range(g.shape(x)[axis])[start:end:step]


@_synonym("Slice")
def _crop(g: _Rewriter, x: str, *bounds: str) -> str | None:
    axis, kept = _only_axis(g, x, *bounds) or (0, range(0))
    is_centred = kept and kept.step == 1 and kept.start == (g.shape(x)[axis] - len(kept)) // 2
    return g.CenterCropPad(x, [len(kept)], axes=[axis]) if is_centred else None


@_synonym("Slice")
def _compress(g: _Rewriter, x: str, *bounds: str) -> str | None:
    axis, kept = _only_axis(g, x, *bounds) or (0, range(0))
    if not kept or kept.step < 0:
        return None
    return g.reshape(g.Compress(x, [at in kept for at in range(g.shape(x)[axis])], axis=axis), g.result)


@_synonym("Slice")
def _reverse(g: _Rewriter, x: str, *bounds: str) -> str | None:
    shape, (axis, kept) = g.shape(x), _only_axis(g, x, *bounds) or (0, range(0))
    if not kept or kept.step != -1 or len(kept) != shape[axis]:
        return None
    batch = math.prod(shape[:axis])
    rows = g.reshape(x, (batch, shape[axis], -1))
    return g.reshape(g.ReverseSequence(rows, [len(kept)] * batch, batch_axis=0, time_axis=1), shape)


@_synonym("Transpose")
def _depth_to_space(g: _Rewriter, x: str, perm: list[int]) -> str | None:
    """Either operator transposes blocks, which is all that is left of it with one channel and one row."""
    *outer, rows, columns = g.shape(x) if len(perm) > 1 else (0, 0)
    if perm != [*range(len(outer)), len(outer) + 1, len(outer)]:
        return None
    side, other = math.isqrt(rows), math.isqrt(columns)
    if side * side == rows > 1:
        blocks = g.DepthToSpace(g.reshape(x, (-1, rows, columns, 1)), blocksize=side, mode="CRD")
        return g.reshape(blocks, g.result)
    if other * other == columns > 1:
        return g.reshape(
            g.SpaceToDepth(g.reshape(x, (-1, 1, rows * other, other)), blocksize=other), g.result
        )
    return None


@_synonym("Where")
def _triangle(g: _Rewriter, mask: str, x: str, zero: str) -> str | None:
    kept, other = g.constant(mask), g.constant(zero)
    if kept is None or other is None or other.any() or g.shape(x) != g.result or len(g.result) < 2:
        return None
    kept, (rows, columns) = np.broadcast_to(kept, g.result), g.result[-2:]
    for diagonal, upper in itertools.product(range(-rows, columns + 1), (0, 1)):
        if (kept == (np.triu if upper else np.tril)(np.ones((rows, columns), bool), diagonal)).all():
            return g.Trilu(x, diagonal, upper=upper)
    return None


@_synonym("ArgMax")
def _hardmax(
    g: _Rewriter, x: str, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> str | None:
    return None if select_last_index else g.ArgMax(g.Hardmax(x, axis=axis), axis=axis, keepdims=keepdims)


@_synonym("LayerNormalization")
def _instance_norm(g: _Rewriter, x: str, scale: str, bias: str = "", axis: int = -1, **given: Any) -> str:
    rows = g.reshape(x, (-1, 1, math.prod(g.result[axis:])))
    normal = g.InstanceNormalization(rows, [1.0], [0.0], epsilon=given.get("epsilon", 1e-5))
    scaled = g.Mul(g.reshape(normal, g.result), scale)
    return g.Add(scaled, bias) if bias else scaled


def _pooled(g: _Rewriter, pool: str, x: str, axes: str, **attributes: int) -> str | None:
    """A reduction of the last axes, as a global pool."""
    shape, listed = g.shape(x), g.constant(axes)
    if listed is None or sorted(listed % len(shape)) != list(range(len(shape)))[-len(listed) :]:
        return None
    image = (1, math.prod(shape[: -len(listed)]), -1, shape[-1])
    return g.reshape(getattr(g, pool)(g.reshape(x, image), **attributes), g.result)


@_synonym("ReduceMean")
def _global_average(g: _Rewriter, x: str, axes: str, **unused: int) -> str | None:
    return _pooled(g, "GlobalAveragePool", x, axes)


@_synonym("ReduceMax")
def _global_maximum(g: _Rewriter, x: str, axes: str, **unused: int) -> str | None:
    return _pooled(g, "GlobalMaxPool", x, axes)


def _squared(g: _Rewriter, x: str) -> str | None:
    product = g.made_by(x, "Mul")
    return product.input[0] if product and product.input[0] == product.input[1] else None


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


@_synonym("ReduceSum")
def _sum_square(g: _Rewriter, x: str, axes: str, **attributes: int) -> str | None:
    return g.ReduceSumSquare(root, axes, **attributes) if (root := _squared(g, x)) else None


@_synonym("Sqrt")
def _l2(g: _Rewriter, x: str) -> str | None:
    total = g.made_by(x, "ReduceSum")
    root = total and _squared(g, total.input[0])
    return g.ReduceL2(root, total.input[1], **_attributes(total)) if root else None


@_synonym("Log")
def _log_sum_exp(g: _Rewriter, x: str) -> str | None:
    total = g.made_by(x, "ReduceSum")
    powers = total and g.made_by(total.input[0], "Exp")
    return g.ReduceLogSumExp(powers.input[0], total.input[1], **_attributes(total)) if powers else None


@_synonym("Log")
def _log_sum(g: _Rewriter, x: str) -> str | None:
    total = g.made_by(x, "ReduceSum")
    return g.ReduceLogSum(*total.input, **_attributes(total)) if total else None
