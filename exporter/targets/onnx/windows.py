"""Rules for convolution, pooling and resampling."""

from __future__ import annotations

import math

from exporter import ir
from exporter.ir import DType
from exporter.ir.ops.windows import Padding, Steps

from .builder import Builder, Tensor
from .departures import INFINITE_POOLS, NAN_IN_EXTREMES, REFLECTED_POINTS, SAMPLED_VOLUMES
from .facts import has_elements, is_on_levels, is_rectified, may_be_empty, may_be_nan
from .movement import reshaped
from .opsets import OLDEST
from .reductions import restore_infinity, restore_nan
from .table import FLOATS, SINGLE, rule

_DILATED_AVERAGE_OPSET, _ANY_RANK_SAMPLING_OPSET = 19, 20


def _pads(padding: Padding) -> list[ir.Size]:
    return [pair[side] for side in (0, 1) for pair in padding]


@rule(
    "conv",
    "Conv",
    SINGLE,
    when=lambda node: has_elements(node) and ir.is_static(_pads(node.attrs["padding"])),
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
    if not (has_elements(node) and ir.is_static([*starts, *ends])):
        return False
    return min(starts) >= 0 and all(
        -end < step for end, step in zip(ends, node.attrs["strides"], strict=True)
    )


@rule("conv_transpose", "ConvTranspose", SINGLE, when=_crops_are_attributes)
def _conv_transpose(
    b: Builder, *operands: Tensor, crop: Steps, groups: int, size: ir.Shape, **steps: ir.Attribute
) -> Tensor:
    ends = _end_crops(b.node)
    pads, extra = [*crop, *(max(end, 0) for end in ends)], [max(-end, 0) for end in ends]
    return b.ConvTranspose(*operands, pads=pads, output_padding=extra, group=groups, **steps)


def _is_plain_pool(node: ir.Node) -> bool:
    """ONNX Runtime wants less padding than window, and merges a Pad into the pool regardless."""
    pads, window = _pads(node.attrs["padding"]), node.attrs["window"]
    if not (has_elements(node) and node.inputs[0].dtype.is_float and ir.is_static(pads)):
        return False
    return not node.inputs[0].made_by("pad") and all(a < k for a, k in zip(pads, window * 2, strict=True))


def _pool_attributes(window: Steps, padding: Padding, strides: Steps, dilations: Steps) -> dict[str, object]:
    spread = {"dilations": dilations} if set(dilations) != {1} else {}
    return {"kernel_shape": window, "pads": _pads(padding), "strides": strides, **spread}


def _first_average_opset(node: ir.Node) -> int:
    return OLDEST if set(node.attrs["dilations"]) == {1} else _DILATED_AVERAGE_OPSET


@rule("avg_pool", "AveragePool", SINGLE, since=_first_average_opset, when=_is_plain_pool)
def _avg_pool(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    return b.AveragePool(x, count_include_pad=1, **_pool_attributes(**geometry))


@rule("max_pool", "MaxPool", SINGLE, when=_is_plain_pool)
def _max_pool(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    attributes, source = _pool_attributes(**geometry), b.node.inputs[0]
    largest = b.MaxPool(x, **attributes)
    if not (is_rectified(source) or is_on_levels(source)) and INFINITE_POOLS.applies():
        largest = restore_infinity(b, largest, b.MaxPool(b.Mul(x, b.scalar(0.5)), **attributes))
    if not (may_be_nan(source) and NAN_IN_EXTREMES.applies()):
        return largest
    if b.opset < _first_average_opset(b.node):
        has_nan = b.MaxPool(b.cast(b.is_nan(x), b.dtype), **attributes)
        return b.Where(b.Less(has_nan, b.scalar(1)), largest, b.scalar(math.nan))
    if is_rectified(source):  # This adds 0 or NaN, and takes one pass less.
        return b.Add(largest, b.Min(_avg_pool(b, x, **geometry), b.scalar(0)))
    return restore_nan(b, largest, _avg_pool(b, b.Abs(x), **geometry))


def _has_exact_places(node: ir.Node) -> bool:
    """The pool that finds a NaN's place holds the places as float32."""
    count = ir.sizes.bounds(ir.product(node.inputs[0].shape[2:]))[1]
    return _is_plain_pool(node) and (count <= 2**24 or not NAN_IN_EXTREMES.applies())


@rule("max_pool_indices", "MaxPool", SINGLE, when=_has_exact_places)
def _max_pool_indices(b: Builder, x: Tensor, **geometry: ir.Attribute) -> Tensor:
    attributes, spatial = _pool_attributes(**geometry), b.node.inputs[0].shape[2:]
    count = ir.product(spatial)
    # ONNX counts places through the batch and the channels too.
    first_largest = b.Mod(b.add("MaxPool", [x], attributes, results=2)[1], b.size(count))
    if not NAN_IN_EXTREMES.applies():
        return first_largest
    places = reshaped(b, b.cast(b.Range(b.size(0), b.size(count), b.size(1)), DType.F32), (), spatial)
    last_nan = b.MaxPool(b.Where(b.is_nan(x), places, b.scalar(-1, DType.F32)), **attributes)
    last_nan = b.cast(last_nan, DType.I64)
    return b.Where(b.Less(last_nan, b.size(0)), first_largest, last_nan)


def _is_plain_resize(node: ir.Node) -> bool:
    """ONNX Runtime's linear mode is for images, and mixes neighbours even along an unchanged axis."""
    before, after = node.inputs[0].shape, node.output.shape
    if may_be_empty(*before, *after) or not node.output.dtype.is_float:
        return False
    changes = all(old != new for old, new in zip(before[2:], after[2:], strict=True))
    return node.attrs["mode"] == "nearest" or (len(before) == 4 and changes)


@rule("resize", "Resize", SINGLE, when=_is_plain_resize)
def _resize(b: Builder, x: Tensor, size: ir.Shape, mode: str, align_corners: bool) -> Tensor:
    shape = b.node.output.shape
    if mode == "linear":
        coordinates = "align_corners" if align_corners else "half_pixel"
        return b.Resize(x, None, None, shape, mode=mode, coordinate_transformation_mode=coordinates)
    return b.Resize(x, None, None, shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _first_sampling_opset(node: ir.Node) -> int:
    return OLDEST if node.output.rank == 4 else _ANY_RANK_SAMPLING_OPSET


def _is_plain_sampling(node: ir.Node) -> bool:
    if may_be_empty(*node.inputs[0].shape[2:]) or not has_elements(node):
        return False
    mode, padding = node.attrs["mode"], node.attrs["padding"]
    if (padding == "reflection" or (mode, padding) == ("cubic", "border")) and REFLECTED_POINTS.applies():
        return False
    return node.output.rank == 4 or not SAMPLED_VOLUMES.applies()


@rule("grid_sample", "GridSample", FLOATS, since=_first_sampling_opset, when=_is_plain_sampling)
def _grid_sample(b: Builder, x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    name = f"bi{mode}" if b.opset < _ANY_RANK_SAMPLING_OPSET and mode != "nearest" else mode
    return b.GridSample(x, grid, mode=name, padding_mode=padding, align_corners=int(align_corners))
