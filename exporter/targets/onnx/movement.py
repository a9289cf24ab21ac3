"""Rules for constants, and for operations that move elements."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType

from .builder import Builder, Tensor
from .facts import may_be_empty
from .reductions import restore_nan
from .table import NUMBERS, ORDERED, RULES

RULES("constant")(lambda b, value: b.module.constant(value))
RULES("size")(lambda b, size: b.size(size))
RULES("broadcast")(lambda b, x, shape: b.Expand(x, shape))
RULES("transpose")(lambda b, x, permutation: b.Transpose(x, perm=permutation))
RULES("concat")(lambda b, *parts, axis: b.Concat(*parts, axis=axis))
RULES("take")(lambda b, x, indices, axis: b.Gather(x, indices, axis=axis))
RULES("gather")(lambda b, x, indices, axis: b.GatherElements(x, indices, axis=axis))


RULES("new_size")(lambda b, count, defines: b.ConstantOfShape(b.Concat(b.Unsqueeze(count, [0]), [0], axis=0)))
RULES("nonzero")(
    lambda b, mask, defines: b.Squeeze(b.NonZero(b.Reshape(mask, [b.node.inputs[0].numel], allowzero=1)), [0])
)


@RULES("iota")
def _iota(b: Builder, length: ir.Size, dtype: DType) -> Tensor:
    steps = b.Range(b.size(0), b.size(length), b.size(1))
    return steps if dtype is DType.I64 else b.cast(steps, dtype)


@RULES("reshape")
def _reshape(b: Builder, x: Tensor, shape: ir.Shape) -> Tensor:
    return reshaped(b, x, b.node.inputs[0].shape, shape)


def reshaped(b: Builder, x: Tensor, before: ir.Shape, shape: ir.Shape) -> Tensor:
    if may_be_empty(*shape):
        return b.Reshape(x, shape, allowzero=1)
    # 0 copies the operand's size and one -1 takes the rest, which often makes the shape a constant.
    short = [
        size if isinstance(size, int) else 0 if before[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    return b.Reshape(x, short if short.count(-1) <= 1 else shape)


@RULES("slice")
def _slice(b: Builder, x: Tensor, starts: ir.Shape, limits: ir.Shape, steps: tuple[int, ...]) -> Tensor:
    rows = zip(starts, limits, steps, b.node.inputs[0].shape, strict=True)
    cuts = [(*row[:2], axis, row[2]) for axis, row in enumerate(rows) if row[:3] != (0, row[3], 1)]
    return b.Slice(x, *zip(*cuts, strict=True)) if cuts else x


@RULES("reverse")
def _reverse(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    count = len(axes)
    return b.Slice(x, [-1] * count, [-(2**63)] * count, axes, [-1] * count)


@RULES("pad", dtypes=ORDERED | {DType.BOOL, DType.BF16}, when=lambda node: not any(node.attrs["interior"]))
def _pad(b: Builder, x: Tensor, fill: Tensor, low: ir.Shape, high: ir.Shape, interior: object) -> Tensor:
    return b.Pad(x, low + high, fill)


# The runtime's ScatterND combines on several threads without a lock, so it serves only to set.
@RULES("put", when=lambda node: node.attrs == {"axis": 0, "combine": "set"})
def _put(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str) -> Tensor:
    if b.node.inputs[1].dtype is not DType.I64:
        indices = b.cast(indices, DType.I64)
    return b.ScatterND(x, b.Unsqueeze(indices, [1]), updates)


@RULES("scatter", dtypes=NUMBERS | {DType.BOOL})
def _scatter(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str) -> Tensor:
    reduction = "none" if combine == "set" else combine
    result = b.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    if combine in ("max", "min") and b.dtype.is_float:
        magnitudes = b.ScatterElements(b.Abs(x), indices, b.Abs(updates), axis=axis, reduction="add")
        return restore_nan(b, result, magnitudes)
    return result
