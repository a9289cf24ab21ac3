"""Rules for reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from exporter import ir
from exporter.ir import DType
from exporter.targets.rules import Translation

from .builder import Builder, Tensor
from .departures import INFINITE_REDUCTIONS, INTEGER_SUMS, NAN_IN_EXTREMES
from .exactness import runs_of
from .facts import may_be_empty, may_be_nan
from .table import NUMBERS, ORDERED, WIDE, rule

# ONNX Runtime's sums of integers are exact up to here.
_LARGEST_EXACT = {DType.I32: 2**31 - 1, DType.I64: 2**53}


def restore_nan(b: Builder, result: Tensor, magnitudes: Tensor) -> Tensor:
    """A sum of the magnitudes of an extreme's elements is NaN just when one of the elements is."""
    return b.Where(b.is_nan(magnitudes), magnitudes, result)


def restore_infinity(b: Builder, result: Tensor, halved: Tensor, is_maximum: bool = True) -> Tensor:
    """`halved` is the extreme of halved elements. Doubled, a finite starting value becomes the infinity."""
    doubled, limits = b.Mul(halved, b.scalar(2)), b.dtype.finfo
    overflows = b.Less(doubled, b.scalar(limits.min)) if is_maximum else b.Less(b.scalar(limits.max), doubled)
    return b.Where(overflows, doubled, result)


def _reduced_sizes(node: ir.Node) -> list[ir.Size]:
    return [node.inputs[0].shape[axis] for axis in node.attrs["axes"]]


def _accumulate(b: Builder, op_type: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """One run of neighbouring axes at a time: that is faster, and each sum is shorter."""
    for run in runs_of(axes):
        x = b.reduce(op_type, x, run)
    return x


def _may_lose_digits(b: Builder) -> bool:
    (x,) = b.node.inputs
    if (source := x.made_by("convert")) and source.inputs[0].dtype is DType.BOOL:
        return False
    count = ir.sizes.bounds(ir.product(_reduced_sizes(b.node)))[1]
    return not max(map(abs, b.facts.ranges[x].numbers)) * count <= _LARGEST_EXACT[b.dtype]


@rule("reduce_sum", "ReduceSum", WIDE)
def _sum(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if b.dtype.is_float:
        return _accumulate(b, "ReduceSum", x, axes)
    if not (_may_lose_digits(b) and INTEGER_SUMS.applies()):
        return b.reduce("ReduceSum", x, axes)
    rank = b.node.inputs[0].rank
    for axis, size in zip(axes, _reduced_sizes(b.node), strict=True):
        padded = b.Pad(x, ir.replaced((0,) * 2 * rank, rank + axis, 1)) if may_be_empty(size) else x
        x = b.Slice(b.CumSum(padded, b.size(axis)), [-1], [2**63 - 1], [axis])
    return b.Squeeze(x, axes)


# ONNX leaves the mean of nothing undefined.
@rule(
    "reduce_mean",
    "ReduceMean",
    when=lambda node: node.output.dtype.is_float and not may_be_empty(*_reduced_sizes(node)),
)
def _mean(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _accumulate(b, "ReduceMean", x, axes)


def _extreme(op_type: str) -> Translation:
    def emit(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        dtype, rank = b.node.output.dtype, b.node.inputs[0].rank
        # A wider type's identity would wrap, and before opset 20 the extreme of nothing is undefined.
        if (dtype is not b.dtype or b.opset < 20) and may_be_empty(*_reduced_sizes(b.node)):
            identity = b.scalar(dtype.lowest if op_type == "ReduceMax" else dtype.highest)
            x = b.Pad(x, [*[0] * rank, *(int(axis in axes) for axis in range(rank))], identity)
        result = b.reduce(op_type, x, axes)
        if may_be_nan(b.node.inputs[0]) and INFINITE_REDUCTIONS.applies():
            halved = b.reduce(op_type, b.Mul(x, b.scalar(0.5)), axes)
            result = restore_infinity(b, result, halved, is_maximum=op_type == "ReduceMax")
        if may_be_nan(b.node.inputs[0]) and NAN_IN_EXTREMES.applies():
            return restore_nan(b, result, b.reduce("ReduceSum", b.Abs(x), axes))
        return result

    return emit


def _position(op_type: str) -> Translation:
    def emit(b: Builder, x: Tensor, axis: int) -> Tensor:
        (place,) = b.add(op_type, [x], {"axis": axis, "keepdims": 0})
        if not (may_be_nan(b.node.inputs[0]) and NAN_IN_EXTREMES.applies()):
            return place
        has_nan = b.is_nan(b.reduce("ReduceSum", b.Abs(x), [axis]))
        return b.Where(has_nan, b.ArgMax(b.cast(b.is_nan(x), DType.U8), axis=axis, keepdims=0), place)

    return emit


rule("reduce_prod", "ReduceProd", when=lambda node: node.output.dtype.is_float or not INTEGER_SUMS.applies())(
    lambda b, x, axes: b.reduce("ReduceProd", x, axes)
)
rule("reduce_max", "ReduceMax", ORDERED)(_extreme("ReduceMax"))
rule("reduce_min", "ReduceMin", ORDERED)(_extreme("ReduceMin"))
rule("argmax", "ArgMax", ORDERED)(_position("ArgMax"))
rule("argmin", "ArgMin", ORDERED)(_position("ArgMin"))
rule("cumsum", "CumSum", WIDE)(lambda b, x, axis: b.CumSum(x, b.size(axis)))


def _takes_some(node: ir.Node) -> bool:
    """TopK's count must be positive."""
    return not may_be_empty(node.outputs[0].shape[node.attrs["axis"]])


@rule("top_k", "TopK", NUMBERS, when=_takes_some)
def _top_k(b: Builder, x: Tensor, axis: int, k: ir.Size, largest: bool) -> Sequence[Tensor]:
    return b.add("TopK", [x, [k]], {"axis": axis, "largest": int(largest)}, results=2)


@rule("sort", "TopK", NUMBERS, when=_takes_some)
def _sort(b: Builder, x: Tensor, axis: int, descending: bool) -> Sequence[Tensor]:
    return _top_k(b, x, axis, b.node.inputs[0].shape[axis], descending)
