"""Stand-ins for PyTorch's tracing kernels, where one is missing, fixes sizes or takes an operator apart."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable
from exporter.ir.ops.recurrent import LONGEST_UNROLLED

from .any_size import ANY_SIZE_OPERATORS
from .branchless import OPERATORS
from .exact_zeros import ZEROS
from .experts import grouped_product
from .least_squares import least_squares
from .margin_losses import MARGIN_LOSSES
from .packed import PACKING
from .recurrent import LAYERS

aten: Any = torch.ops.aten

# Fake kernels, which make an operator's results without data, in place of its meta kernel.
FAKES = OperatorTable[Callable[..., Any]]("fake kernel")
# Composite kernels, which run above autograd in place of tracing's Python kernel. None keeps eager's kernel.
COMPOSITES = OperatorTable[Callable[..., Any] | None](
    "composite kernel", LAYERS, PACKING, OPERATORS, MARGIN_LOSSES, ANY_SIZE_OPERATORS
)

# The name of each way to interpolate, and its number of spatial axes.
RESIZES = {
    **{f"{kind}{n}d": n for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)},
    **{f"_upsample_{kind}2d_aa": 2 for kind in ("bilinear", "bicubic", "lanczos")},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}


def _fake(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: FAKES.register(ops, function)


def _in_format_of(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, memory_format=torch_private.suggest_memory_format(x))


def _resized(x: Tensor, size: Sequence[Any], *_: Any) -> Tensor:
    if x.dim() != len(size) + 2 or not all(extent > 0 for extent in (*size, *x.shape[1:])):
        raise RuntimeError(f"cannot interpolate {list(x.shape)} to {list(size)}")
    return _in_format_of(x, (*x.shape[:2], *size))


def _resized_gradient(grad: Tensor, _: Sequence[Any], shape: Sequence[Any], *__: Any) -> Tensor:
    return _in_format_of(grad, shape)


def _resize_by_size_or_factors(op: Any) -> Callable[..., Tensor]:
    def call(x: Tensor, size: Any, *rest: Any) -> Tensor:
        *corners, factors = rest
        if size is None:
            pairs = zip(x.shape[2:], factors, strict=True)
            size = [
                n * int(factor) if factor == int(factor) else torch.sym_int(n * factor) for n, factor in pairs
            ]
        return op(x, size, *corners, *(factors or ()))

    return call


for _name in RESIZES:
    _op = getattr(aten, _name)
    COMPOSITES.register([_op.default], None)
    COMPOSITES.register([_op.vec], _resize_by_size_or_factors(_op.default))
    FAKES.register([_op.default], _resized)
    FAKES.register([getattr(aten, f"{_name}_backward").default], _resized_gradient)


@_fake(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _ctc_loss(scores: Tensor, targets: Tensor, _: Any, lengths: Any, *__: Any) -> Any:
    longest = targets.shape[-1] if isinstance(lengths, Tensor) else max(lengths)
    steps, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * longest + 1)


@_fake(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _ctc_loss_backward(_: Tensor, scores: Tensor, *__: Any) -> Tensor:
    return scores.new_empty(scores.shape)


@_fake(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, *_: Any) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError("histc needs floating-point input on the CPU")
    return x.new_empty(bins)


@_fake(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def _histogram(x: Tensor, bins: Any = 100, **_: Any) -> Any:
    count = bins.shape[0] - 1 if isinstance(bins, Tensor) else bins
    return x.new_empty(count), x.new_empty(count + 1)


@_fake(aten._histogramdd_bin_edges.default)
def _histogram_edges(x: Tensor, bins: Sequence[int], **_: Any) -> Any:
    return [x.new_empty(count + 1) for count in bins]


@_fake(aten._histogramdd_from_bin_cts.default, aten._histogramdd_from_bin_tensors.default)
def _histogram_counts(x: Tensor, bins: Sequence[Any], **_: Any) -> Tensor:
    return x.new_empty(
        [axis_bins.shape[0] - 1 if isinstance(axis_bins, Tensor) else axis_bins for axis_bins in bins]
    )


@_fake(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(_: Tensor, direction: Tensor, length: Tensor, *__: Any) -> Any:
    return direction.new_empty(direction.shape), length.new_empty(length.shape)


@_fake(aten.fractional_max_pool3d_backward.default)
def _pool_backward(_: Tensor, x: Tensor, *__: Any) -> Tensor:
    return x.new_empty(x.shape)


class _RunningProduct(torch.autograd.Function):
    """Eager's gradient without its branches on data. PyTorch's own form for tracing loops over the axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        result, ctx.dim = x.cumprod(dim), dim
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, result), dim = ctx.saved_tensors, ctx.dim
        zeros = (x == 0).cumsum(dim)
        first_zero = (x == 0) & (zeros == 1)
        usual, without_zero = (
            (grad * product).flip(dim).cumsum(dim).flip(dim)
            for product in (result, x.masked_fill(first_zero, 1).cumprod(dim))
        )
        at_zeros = torch.where(first_zero, without_zero, 0)
        return torch.where(zeros == 0, usual / x.masked_fill(x == 0, 1), at_zeros), None


def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    length = x.shape[dim] if x.dim() else 1
    is_short = isinstance(length, int) and length <= LONGEST_UNROLLED
    if is_short or not (x.requires_grad and torch.is_grad_enabled()) or x.is_complex():
        return torch_private.call_autograd_kernel(aten.cumprod.default, x, dim, dtype=dtype)
    return _RunningProduct.apply(x.to(dtype or x.dtype), dim)


def _index_fill(x: Tensor, dim: int, indices: Tensor, fill: Tensor) -> Tensor:
    """PyTorch's gradient for the fill value takes the unique indices, whose number depends on the data."""
    if not fill.requires_grad or fill.dim():
        return torch_private.call_autograd_kernel(aten.index_fill.int_Tensor, x, dim, indices, fill)
    return torch.where(
        torch.zeros_like(x, dtype=torch.bool).index_fill(dim, indices, True), fill.to(x.dtype), x
    )


COMPOSITES.register([aten.cumprod.default], _cumprod)
COMPOSITES.register([aten.index_fill.int_Tensor], _index_fill)


@_fake(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    # PyTorch's own bound on the size forgets that the mask may be the larger one.
    return torch.masked_select(*torch.broadcast_tensors(x, mask))


@_fake(aten.unique_consecutive.default)
def _unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    # PyTorch's fake kernel gives a wrong shape for a negative axis.
    return aten.unique_consecutive.default(x, inverse, counts, dim and dim % max(x.dim(), 1))


def _view(op: Any, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """PyTorch's own kernel splits and merges axis by axis, with guards at every step."""
    if any(isinstance(size, torch.SymInt) for size in (*x.shape, *shape)):
        with contextlib.suppress(RuntimeError, ValueError), torch_private.without_asking_sizes():
            return op(x, shape)
    return op(x, shape)


for _op in (aten.view.default, aten._unsafe_view.default):
    FAKES.register([_op], functools.partial(_view, _op))
FAKES.register([aten.linalg_lstsq.default], least_squares)
FAKES.register([ZEROS], torch.empty)


@_fake(aten.geqrf.default)
def _geqrf(a: Tensor) -> Any:
    return a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], torch.sym_min(*a.shape[-2:]))


@_fake(aten._grouped_mm.default)
def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    groups = () if left.dim() != right.dim() else left.shape[:-2] or offs.shape
    return left.new_empty(*groups, left.shape[-2], right.shape[-1], dtype=out_dtype)


def _grouped_rows(left: Tensor, right: Tensor, offs: Any = None, *rest: Any, **named: Any) -> Tensor:
    if (left.dim(), right.dim()) == (2, 3) and all(option is None for option in (*rest, *named.values())):
        return grouped_product(left, right, offs)
    return torch_private.call_autograd_kernel(aten._grouped_mm.default, left, right, offs, *rest, **named)


COMPOSITES.register([aten._grouped_mm.default], _grouped_rows)


def _conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    result = torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1).contiguous()


COMPOSITES.register([aten.conv_tbc.default], _conv_tbc)


@_fake(aten.grid_sampler_2d.default)
def _grid_sample(x: Tensor, grid: Tensor, *_: Any) -> Tensor:
    if x.dtype != grid.dtype or grid.dim() != 4 or (grid.shape[0], grid.shape[3]) != (x.shape[0], 2):
        raise RuntimeError("grid_sample needs a grid of pairs, with the input's batch size and dtype")
    return x.new_empty(*x.shape[:2], *grid.shape[1:3])
