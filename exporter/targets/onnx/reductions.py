"""Rules for reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from exporter import ir
from exporter.ir import DType
from exporter.targets.rules import Translation

from .builder import Builder, Tensor
from .facts import may_be_empty
from .table import FLOATS, NUMBERS, ORDERED, RULES, WIDE

# The runtime adds one element after another, so its error grows with their number. PyTorch's does not.
_LONGEST_FLOAT32_SUM = 8192


def restore_nan(b: Builder, result: Tensor, magnitudes: Tensor) -> Tensor:
    """The runtime's extremes skip NaN. A sum of the same elements' magnitudes is NaN just when one is."""
    return b.Where(b.IsNaN(magnitudes), magnitudes, result)


def _reduced_sizes(node: ir.Node) -> list[ir.Size]:
    return [node.inputs[0].shape[axis] for axis in node.attrs["axes"]]


def _accumulate(b: Builder, op_type: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape = b.node.inputs[0].shape
    # One run of neighbouring axes at a time: that is faster, and each sum is shorter.
    runs: list[list[int]] = []
    for axis in axes:
        if runs and runs[-1][-1] == axis - 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    for run in reversed(runs):
        count = ir.sizes.example(ir.product(shape[axis] for axis in run))
        lanes = 8 if run[-1] == len(shape) - 1 else 1  # Along the last axis it keeps a vector of sums.
        widen = b.dtype is DType.F32 and (count is None or count > _LONGEST_FLOAT32_SUM * lanes)
        (x,) = b.add(op_type, [b.cast(x, DType.F64) if widen else x, run], {"keepdims": 0})
        x = b.cast(x, DType.F32) if widen else x
    return x


@RULES("reduce_sum", dtypes=WIDE)
def _sum(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if b.dtype.is_float:
        return _accumulate(b, "ReduceSum", x, axes)
    source = b.node.inputs[0].made_by("convert")
    if source and source.inputs[0].dtype is DType.BOOL:
        return b.ReduceSum(x, axes, keepdims=0)
    # ReduceSum takes integers through float64 and saturates. CumSum is exact, and wraps.
    for axis, size in zip(axes, _reduced_sizes(b.node), strict=True):
        padded = b.Pad(x, [0, 1], None, [axis]) if may_be_empty(size) else x
        x = b.Slice(b.CumSum(padded, b.size(axis)), [-1], [2**63 - 1], [axis])
    return b.Squeeze(x, axes)


# The runtime's mean of nothing is 0.
@RULES("reduce_mean", dtypes=FLOATS, when=lambda node: not may_be_empty(*_reduced_sizes(node)))
def _mean(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _accumulate(b, "ReduceMean", x, axes)


def _extreme(op_type: str) -> Translation:
    def emit(b: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        dtype = b.node.output.dtype
        if dtype is not b.dtype and may_be_empty(*_reduced_sizes(b.node)):  # The wider identity would wrap.
            identity = b.scalar(dtype.lowest if op_type == "ReduceMax" else dtype.highest)
            x = b.Pad(x, [0] * len(axes) + [1] * len(axes), identity, axes)
        (result,) = b.add(op_type, [x, axes], {"keepdims": 0})
        return restore_nan(b, result, b.ReduceSum(b.Abs(x), axes, keepdims=0)) if dtype.is_float else result

    return emit


def _position(op_type: str) -> Translation:
    def emit(b: Builder, x: Tensor, axis: int) -> Tensor:
        (place,) = b.add(op_type, [x], {"axis": axis, "keepdims": 0})
        if not b.dtype.is_float:
            return place
        has_nan = b.IsNaN(b.ReduceSum(b.Abs(x), [axis], keepdims=0))
        return b.Where(has_nan, b.ArgMax(b.cast(b.IsNaN(x), DType.U8), axis=axis, keepdims=0), place)

    return emit


RULES("reduce_prod", dtypes=FLOATS)(lambda b, x, axes: b.ReduceProd(x, axes, keepdims=0))
RULES("reduce_max", dtypes=ORDERED)(_extreme("ReduceMax"))
RULES("reduce_min", dtypes=ORDERED)(_extreme("ReduceMin"))
RULES("argmax", dtypes=ORDERED)(_position("ArgMax"))
RULES("argmin", dtypes=ORDERED)(_position("ArgMin"))


@RULES("cumsum", dtypes=WIDE)
def _cumsum(b: Builder, x: Tensor, axis: int) -> Tensor:
    if b.dtype is DType.F32:  # PyTorch keeps the running sum in float64.
        return b.cast(b.CumSum(b.cast(x, DType.F64), b.size(axis)), DType.F32)
    return b.CumSum(x, b.size(axis))


@RULES("top_k", dtypes=NUMBERS)
def _top_k(b: Builder, x: Tensor, axis: int, k: ir.Size, largest: bool) -> Sequence[Tensor]:
    return b.add("TopK", [x, [k]], {"axis": axis, "largest": int(largest)}, results=2)


@RULES("sort", dtypes=NUMBERS)
def _sort(b: Builder, x: Tensor, axis: int, descending: bool) -> Sequence[Tensor]:
    return _top_k(b, x, axis, b.node.inputs[0].shape[axis], descending)
