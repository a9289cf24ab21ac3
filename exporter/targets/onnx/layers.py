"""Rules for matrix products, convolution, pooling and normalisation."""

from __future__ import annotations

from exporter import ir
from exporter.ir import DType
from exporter.ir.ops.windows import Padding, Steps

from .builder import Builder, Tensor
from .facts import is_rectified, may_be_empty
from .movement import reshaped
from .reductions import restore_nan
from .table import FLOATS, RULES, SINGLE, WIDE


def _untransposed(matrix: Tensor) -> tuple[Tensor, bool]:
    source = matrix.producer()
    operand = source.inputs[0] if source and source.op_type == "Transpose" else None
    return (matrix, False) if operand is None else (operand, True)


def _gemm(b: Builder, left: Tensor, right: Tensor, *bias: Tensor, transposed: bool = False) -> Tensor:
    (left, flip_left), (right, flip_right) = _untransposed(left), _untransposed(right)
    if not (bias or flip_left or flip_right != transposed):
        return b.MatMul(left, right)
    return b.Gemm(left, right, *bias, transA=int(flip_left), transB=int(flip_right != transposed))


@RULES("matmul", dtypes=WIDE, broadcasts=True)
def _matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return _gemm(b, left, right) if b.node.output.rank == 2 and b.dtype.is_float else b.MatMul(left, right)


@RULES("linear", dtypes=FLOATS)
def _linear(b: Builder, x: Tensor, weight: Tensor, *bias: Tensor, transposed: bool) -> Tensor:
    if b.node.output.rank == 2:
        return _gemm(b, x, weight, *bias, transposed=transposed)
    product = b.MatMul(x, b.shared("Transpose", weight, perm=(1, 0)) if transposed else weight)
    return b.Add(product, *bias) if bias else product


RULES("softmax", dtypes=FLOATS)(lambda b, x, axis: b.Softmax(x, axis=axis))
RULES("log_softmax", dtypes=SINGLE)(lambda b, x, axis: b.LogSoftmax(x, axis=axis))


def _has_elements(node: ir.Node) -> bool:
    return all(0 not in value.shape for value in node.inputs)


# An attribute is a float32, which would round the epsilon of a float64 norm.
@RULES("layer_norm", dtypes=SINGLE, when=lambda node: _has_elements(node) and node.inputs[1].rank > 0)
def _layer_norm(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return b.LayerNormalization(x, scale, bias, axis=-b.node.inputs[1].rank, epsilon=float(epsilon))


@RULES("batch_norm", dtypes=SINGLE, when=_has_elements)
def _batch_norm(b: Builder, *operands: Tensor, epsilon: float) -> Tensor:
    return b.BatchNormalization(*operands, epsilon=float(epsilon))


def _pads(padding: Padding) -> list[ir.Size]:
    return [pair[side] for side in (0, 1) for pair in padding]


@RULES(
    "conv",
    dtypes=SINGLE,
    when=lambda node: _has_elements(node) and ir.is_static(_pads(node.attrs["padding"])),
)
def _conv(b: Builder, *operands: Tensor, padding: Padding, groups: int, **steps: ir.Attribute) -> Tensor:
    return b.Conv(*operands, pads=_pads(padding), group=groups, **steps)


def uncropped_sizes(x: ir.Value, weight: ir.Value, strides: Steps, dilations: Steps) -> list[ir.Size]:
    """The spatial sizes of a full transposed convolution."""
    parts = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
    return [(size - 1) * stride + (kernel - 1) * dilation + 1 for size, kernel, stride, dilation in parts]


def _end_crops(node: ir.Node) -> list[ir.Size]:
    attrs = node.attrs
    full = uncropped_sizes(node.inputs[0], node.inputs[1], attrs["strides"], attrs["dilations"])
    return [whole - crop - size for whole, crop, size in zip(full, attrs["crop"], attrs["size"], strict=True)]


def _crops_are_attributes(node: ir.Node) -> bool:
    ends, starts = _end_crops(node), node.attrs["crop"]
    if not (_has_elements(node) and ir.is_static([*starts, *ends])):
        return False
    return min(starts) >= 0 and all(
        -end < step for end, step in zip(ends, node.attrs["strides"], strict=True)
    )


@RULES("conv_transpose", dtypes=SINGLE, when=_crops_are_attributes)
def _conv_transpose(
    b: Builder, *operands: Tensor, crop: Steps, groups: int, size: ir.Shape, **steps: ir.Attribute
) -> Tensor:
    ends = _end_crops(b.node)
    pads, extra = [*crop, *(max(end, 0) for end in ends)], [max(-end, 0) for end in ends]
    return b.ConvTranspose(*operands, pads=pads, output_padding=extra, group=groups, **steps)


def _is_plain_pool(node: ir.Node) -> bool:
    """The runtime wants less padding than window, and its optimiser merges a Pad into the pool regardless."""
    pads, window = _pads(node.attrs["padding"]), node.attrs["window"]
    if not (_has_elements(node) and node.inputs[0].dtype.is_float and ir.is_static(pads)):
        return False
    return not node.inputs[0].made_by("pad") and all(a < k for a, k in zip(pads, window * 2, strict=True))


def _pool_attributes(window: Steps, padding: Padding, **steps: ir.Attribute) -> dict[str, object]:
    return {"kernel_shape": window, "pads": _pads(padding), **steps}


@RULES("avg_pool", dtypes=SINGLE, when=_is_plain_pool)
def _avg_pool(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    return b.AveragePool(x, count_include_pad=1, **_pool_attributes(**geometry))


@RULES("max_pool", dtypes=SINGLE, when=_is_plain_pool)
def _max_pool(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    attributes = _pool_attributes(**geometry)
    if is_rectified(b.node.inputs[0]):
        # The runtime's MaxPool skips NaN. This adds 0 or NaN, by operators that keep its blocked layout.
        zero_or_nan = b.HardSigmoid(_avg_pool(b, x, **geometry), alpha=-1.0, beta=0.0)
        return b.Add(b.MaxPool(x, **attributes), zero_or_nan)
    # The runtime starts from the lowest finite number. Doubled, that is the minus infinity it should be.
    largest = b.MaxPool(x, **attributes)
    doubled = b.Mul(b.MaxPool(b.Mul(x, b.scalar(0.5)), **attributes), b.scalar(2))
    largest = b.Where(b.IsInf(doubled), doubled, largest)
    return restore_nan(b, largest, _avg_pool(b, b.Abs(x), **geometry))


@RULES("max_pool_indices", dtypes=SINGLE, when=_is_plain_pool)
def _max_pool_indices(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    attributes, spatial = _pool_attributes(**geometry), b.node.inputs[0].shape[2:]
    count = ir.product(spatial)
    # ONNX counts places through the batch and the channels too.
    first_largest = b.Mod(b.add("MaxPool", [x], attributes, results=2)[1], b.size(count))
    exact = DType.F32 if ir.sizes.bounds(count)[1] <= 2**24 else DType.F64
    places = reshaped(b, b.cast(b.Range(b.size(0), b.size(count), b.size(1)), exact), (), spatial)
    last_nan = b.MaxPool(b.Where(b.IsNaN(x), places, b.scalar(-1, exact)), **attributes)
    last_nan = b.cast(last_nan, DType.I64)
    return b.Where(b.Less(last_nan, b.size(0)), first_largest, last_nan)


def _is_plain_resize(node: ir.Node) -> bool:
    """The runtime's linear mode is for images. It mixes neighbours along an axis that keeps its size, too."""
    before, after = node.inputs[0].shape, node.output.shape
    if may_be_empty(*before, *after) or not node.output.dtype.is_float:
        return False
    changes = all(old != new for old, new in zip(before[2:], after[2:], strict=True))
    return node.attrs["mode"] == "nearest" or (len(before) == 4 and changes)


@RULES("resize", dtypes=SINGLE, when=_is_plain_resize)
def _resize(b: Builder, x: Tensor, size: ir.Shape, mode: str, align_corners: bool) -> Tensor:
    shape = b.node.output.shape
    if mode == "linear":
        coordinates = "align_corners" if align_corners else "half_pixel"
        return b.Resize(x, None, None, shape, mode=mode, coordinate_transformation_mode=coordinates)
    return b.Resize(x, None, None, shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
