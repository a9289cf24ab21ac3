"""Rules for constants, and for operations that move elements."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType
from exporter.passes.stored import STORED

from .builder import Builder, Tensor
from .departures import NAN_IN_EXTREMES, THREADED_SCATTERS
from .facts import may_be_empty
from .opsets import OLDEST
from .reductions import restore_nan
from .table import NUMBERS, ORDERED, rule

_SCATTERED_EXTREMES_OPSET = 18

rule("constant")(lambda b, value: b.module.constant(value))
rule(STORED.name)(lambda b, weight: b.module.weight(weight))
rule("size")(lambda b, size: b.size(size))
rule("broadcast")(lambda b, x, shape: b.Expand(x, shape))
rule("transpose")(lambda b, x, permutation: b.Transpose(x, perm=permutation))
rule("concat")(lambda b, *parts, axis: b.Concat(*parts, axis=axis))
rule("take", "Gather")(lambda b, x, indices, axis: b.Gather(x, indices, axis=axis))
rule("gather")(lambda b, x, indices, axis: b.GatherElements(x, indices, axis=axis))


rule("new_size")(lambda b, count, defines: b.ConstantOfShape(b.Concat(b.Unsqueeze(count, [0]), [0], axis=0)))
rule("nonzero")(
    lambda b, mask, defines: b.Squeeze(b.NonZero(b.Reshape(mask, [b.node.inputs[0].numel], allowzero=1)), [0])
)


@rule("iota")
def _iota(b: Builder, length: ir.Size, dtype: DType) -> Tensor:
    steps = b.Range(b.size(0), b.size(length), b.size(1))
    return steps if dtype is DType.I64 else b.cast(steps, dtype)


@rule("reshape")
def _reshape(b: Builder, x: Tensor, shape: ir.Shape) -> Tensor:
    (source,), producer = b.node.inputs, x.producer()
    node = source.node if b.facts.uses[source] == 1 else None
    if node and producer and node.has(ir.Trait.REDUCTION) and (reduction := b.reductions.get(x)):
        op_type, operand, axes = reduction
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(node.inputs[0].shape))
        if shape == kept and tuple(axes) == node.attrs["axes"]:
            return b.reduce(op_type, operand, axes, keepdims=True)
    if node and node.is_a("slice") and node not in b.facts.splits:
        whole = node.inputs[0]
        for axis in range(whole.rank):
            if source.shape == ir.replaced(whole.shape, axis, 1) and shape == ir.replaced(whole.shape, axis):
                return b.Gather(b.tensor_of(whole), b.size(node.attrs["starts"][axis]), axis=axis)
    return reshaped(b, x, source.shape, shape)


def reshaped(b: Builder, x: Tensor, before: ir.Shape, shape: ir.Shape) -> Tensor:
    if may_be_empty(*shape):
        return b.Reshape(x, shape, allowzero=1)
    # 0 copies the operand's size and one -1 takes the rest, which often makes the shape a constant.
    short = [
        size if isinstance(size, int) else 0 if before[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    return b.Reshape(x, short if short.count(-1) <= 1 else shape)


@rule("slice")
def _slice(b: Builder, x: Tensor, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]) -> Tensor:
    if split := b.facts.splits.get(b.node):
        axis, sizes, place = split
        return b.split(x, axis, sizes)[place]
    rows = zip(starts, limits, steps, b.node.inputs[0].shape, strict=True)
    cuts = [(*row[:2], axis, row[2]) for axis, row in enumerate(rows) if row[:3] != (0, row[3], 1)]
    return b.Slice(x, *zip(*cuts, strict=True)) if cuts else x


@rule("reverse")
def _reverse(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    count = len(axes)
    return b.Slice(x, [-1] * count, [-(2**63)] * count, axes, [-1] * count)


@rule("pad", "Pad", ORDERED | {DType.BOOL}, when=lambda node: not any(node.attrs["interior"]))
def _pad(b: Builder, x: Tensor, fill: Tensor, low: ir.Shape, high: ir.Shape, interior: object) -> Tensor:
    return b.Pad(x, low + high, fill)


@rule("pad_edges", "Pad", ORDERED | {DType.BOOL}, when=lambda node: not may_be_empty(*node.inputs[0].shape))
def _pad_edges(b: Builder, x: Tensor, low: ir.Shape, high: ir.Shape, reflect: bool) -> Tensor:
    return b.Pad(x, low + high, mode="reflect" if reflect else "edge")


def _first_scatter_opset(node: ir.Node) -> int:
    return _SCATTERED_EXTREMES_OPSET if node.attrs["combine"] in ("max", "min") else OLDEST


def _reduction(combine: str) -> dict[str, str]:
    return {} if combine == "set" else {"reduction": combine}


def _writes_rows(node: ir.Node) -> bool:
    combine = node.attrs["combine"]
    return node.attrs["axis"] == 0 and (
        combine == "set" or (combine == "add" and not THREADED_SCATTERS.applies())
    )


@rule("put", "ScatterND", when=_writes_rows)
def _put(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str) -> Tensor:
    if b.node.inputs[1].dtype is not DType.I64:
        indices = b.cast(indices, DType.I64)
    return b.ScatterND(x, b.Unsqueeze(indices, [1]), updates, **_reduction(combine))


@rule("scatter", "ScatterElements", NUMBERS | {DType.BOOL}, since=_first_scatter_opset)
def _scatter(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str) -> Tensor:
    result = b.ScatterElements(x, indices, updates, axis=axis, **_reduction(combine))
    if combine in ("max", "min") and b.dtype.is_float and NAN_IN_EXTREMES.applies():
        magnitudes = b.ScatterElements(b.Abs(x), indices, b.Abs(updates), axis=axis, reduction="add")
        return restore_nan(b, result, magnitudes)
    return result
