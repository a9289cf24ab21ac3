"""Other ways to run eager PyTorch: wholly in float64, and with its roundings drawn afresh."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from exporter.frontend.sandbox import WIDER
from exporter.frontend.tensors import dtype_name, to_array
from exporter.frontend.torch_private import (
    TorchDispatchMode,
    is_zero_tensor,
    library_decomposition,
    schema_of,
    with_real_zeros,
)

from .tolerance import COMPUTED_IN_FLOAT32, NARROWED, PRECISIONS, coarser, typical_and_scale


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operators that move, select or count values. No implementation rounds in them.
_EXACT = _names(
    """
    eq ne lt le gt ge
    abs alias amax amin aminmax as_strided_scatter cat ceil clamp clamp_max clamp_min clone complex conj
    conj_physical constant_pad_nd convert_element_type copy copysign cummax cummin diag_embed
    diagonal_backward diagonal_scatter embedding empty empty_like empty_permuted empty_strided eye fill flip
    floor floor_divide fmax fmin fmod frac frexp full full_like gather hardshrink hardshrink_backward hardtanh
    hardtanh_backward heaviside im2col index index_copy index_fill index_select kthvalue lift_fresh
    lift_fresh_copy masked_fill masked_scatter masked_select max max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d maximum median
    min minimum mode nan_to_num nanmedian neg new_empty new_empty_strided new_full new_ones new_zeros
    nextafter ones ones_like pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d
    relu remainder repeat replication_pad1d replication_pad2d replication_pad3d resize resize_as roll rot90
    round scalar_tensor scatter select_backward select_scatter set sgn sign slice_backward slice_scatter sort
    stack take threshold threshold_backward to_copy topk tril triu trunc unique unique2 unique_consecutive
    unique_dim unsafe_index unsafe_view upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero
    zeros zeros_like bernoulli normal rand rand_like randn randn_like uniform
    """
)
# Exact operators whose result jumps when a narrow type moves an operand, or makes close values equal.
_JUMPING = _names("kthvalue median nanmedian topk round searchsorted bucketize")
# Operators that round once, correctly, on every machine.
_BASIC = _names("add sub rsub mul div reciprocal sqrt leaky_relu multilabel_margin_loss_forward")
# Operators whose error in an element follows that element's own terms, and not the rest of the tensor.
_LOCAL = _BASIC | _names(
    "mm addmm bmm baddbmm mv addmv dot convolution convolution_backward sum mean addcmul addcdiv lerp"
)
# Eager sums in a tree, where others may sum in a row.
_SUMS = _names("sum nansum mean prod var std var_mean std_mean linalg_vector_norm")
# Operators that cancel inside, where perturbing their operands and results does not show it.
_FUSED = _names(
    """
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward gelu gelu_backward softmax log_softmax softmax_backward_data
    log_softmax_backward_data logsumexp silu_backward mish_backward elu_backward softplus_backward
    glu_backward tanh_backward hardswish hardswish_backward hardsigmoid log_sigmoid_backward
    binary_cross_entropy binary_cross_entropy_with_logits weight_norm_interface lerp sinc
    mse_loss smooth_l1_loss huber_loss soft_margin_loss nll_loss_forward nll_loss2d_forward
    """
)
# A longer sum in a row loses so much that no backend should get away with it.
_LONGEST_ROW = 4096
_PIECE = 1 << 16
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOW_BITS = {torch.bfloat16: 0xF, torch.float16: 0x3F, torch.float32: 0xFFF, torch.float64: 0xFFFFFF}


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return (
        {key: _map(function, item) for key, item in value.items()} if type(value) is dict else function(value)
    )


def _is_float(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    return dtype_name(value.dtype) in PRECISIONS and not (value.is_meta or is_zero_tensor(value))


def _floats(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _floats(item)]
    return [value] if _is_float(value) else []


class EagerMode(TorchDispatchMode):
    """Reaches into the branches and bodies of control flow too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(op, "overloadpacket"):
            return self.run(op, args if op.is_view else with_real_zeros(args), kwargs or {})
        return op(*(self._inside(arg) if callable(arg) else arg for arg in args), **kwargs or {})

    def _inside(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def run_body(*args: Any) -> Any:
            with self:
                return body(*args)

        return run_body

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class _Float64(EagerMode):
    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.view.dtype and (_is_float(args[0]) or args[1] in WIDER):
            raise TypeError("the model reads the bits of a float")
        wide = _map(_widen, args)
        result = op(*wide, **_map(_widen, kwargs))
        if args and _is_float(args[0]) and args[0].dtype in WIDER:
            first = schema_of(op).arguments[0].alias_info
            if first is not None and first.is_write:
                raise TypeError(
                    f"the model writes to a {dtype_name(args[0].dtype)} tensor that it does not own"
                )
        return result


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Every float that is made, cast or read inside is float64, whatever type the code asks for."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            yield
    finally:
        torch.set_default_dtype(default)


@functools.cache
def _name_of(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_")


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_rounded(tensor: torch.Tensor) -> torch.Tensor:
    """Where the low bits are in use. Values such as 0, 1.5 and small integers come out exact everywhere."""
    return (tensor.view(_BITS[tensor.element_size()]) & _LOW_BITS[tensor.dtype]) != 0


def _has_rounded(tensor: torch.Tensor) -> bool:
    return any(_is_rounded(piece).any() for piece in _as_real(tensor).reshape(-1).split(_PIECE))


def _selects(name: str, args: Any, kwargs: Any) -> bool:
    """Whether an argument makes the operator pick or floor a value."""
    options = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (str, float))]
    if name == "linalg_vector_norm":
        return any(option in (math.inf, -math.inf) for option in options)
    return any(option in ("amax", "amin", "max", "min", "floor", "trunc") for option in options)


def _is_exact(op: Any, args: Any, kwargs: Any) -> bool:
    name = _name_of(op)
    return op.is_view or name in _EXACT or name.endswith("_copy") or _selects(name, args, kwargs)


def _error_in_a_row(name: str, x: torch.Tensor, args: Any, result: torch.Tensor) -> torch.Tensor | None:
    """What adding one term after another loses. Equal terms round the same way, unlike random noise."""
    power, axes = (args[0] if args else 2, args[1:2]) if name == "linalg_vector_norm" else (2, args[:1])
    listed = axes[0] if axes and isinstance(axes[0], (list, tuple)) else None
    reduced = sorted({axis % x.ndim for axis in listed or range(x.ndim)}) if x.ndim else []
    count = math.prod(x.shape[axis] for axis in reduced)
    is_single = x.dtype is result.dtype is torch.float32
    if not (is_single and x.numel() and 2 < count <= _LONGEST_ROW and power in (1, 2)):
        return None
    rows = x.detach().movedim(reduced, list(range(-len(reduced), 0))).reshape(-1, count).resolve_neg().numpy()
    with np.errstate(all="ignore"):
        if name not in ("sum", "mean"):
            centre = 0 if name == "linalg_vector_norm" else rows.mean(1, keepdims=True)
            rows = np.abs(rows - centre) ** power
        totals = rows.sum(1, dtype=np.float64)
        error = rows.cumsum(1)[:, -1] - totals
        if name in ("sum", "mean"):
            error /= count if name == "mean" else 1
        else:  # The result is a multiple of the sum, or its root.
            error *= result.detach().reshape(-1).numpy() / totals / (1 if name.startswith("var") else power)
    return torch.from_numpy(error).nan_to_num(0, 0, 0).view(result.shape)


class Perturbed(EagerMode):
    """Moves each inexact operator's operands and results by about one rounding.

    Runs 2n and 2n + 1 move in opposite directions, so a near-tie flips in one of the two.
    """

    def __init__(self, run: int, float32_as: str | None = None, narrowed: bool = False) -> None:
        """With `float32_as`, a float32 rounding has that dtype's size, and every operand is rounded anew.

        With `narrowed`, float64 is rounded anew as well, as float32.
        """
        super().__init__()
        self._float32_as, self._narrowed = float32_as, narrowed
        self._generator = torch.Generator().manual_seed(run // 2)
        self._sign = -1 if run % 2 else 1

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(op)
        if name in _JUMPING and self._float32_as not in (None, "float32") and not schema_of(op).is_mutable:
            return op(*_map(lambda arg: self._moved(arg, 1) if _is_float(arg) else arg, args), **kwargs)
        if _is_exact(op, args, kwargs):
            return op(*args, **kwargs)
        if name in _FUSED and not schema_of(op).is_mutable and (parts := library_decomposition(op)):
            return self._run_fused(op, parts, args, kwargs)
        if name == "euclidean_dist":
            return self._run_distances(op, *args)
        operands = _floats(args)
        rounds_operands = self._float32_as or any(
            operand.is_complex() or self._is_narrowed(operand) for operand in operands
        )
        if name in _BASIC and not rounds_operands:
            return self._settle(op(*args, **kwargs), 1, everywhere=False)
        steps = 1.0
        if name in _SUMS and operands and operands[0].element_size() > 2:
            terms = operands[0].numel() / max(_floats(op(*args, **kwargs))[0].numel(), 1)
            steps = max(1.0, math.sqrt(terms) / 8)
        is_function = torch.Tag.pointwise in op.tags
        everywhere = is_function or any(map(_has_rounded, operands))
        if "batch_norm" in name and _is_float(args[0]):  # Batch norm may write to its statistics only.
            result = op(self._moved(args[0], steps), *args[1:], **kwargs)
        elif schema_of(op).is_mutable or "batch_norm" in name:
            result = op(*args, **kwargs)
        else:
            result = op(*_map(lambda arg: self._moved(arg, steps) if _is_float(arg) else arg, args), **kwargs)
            if not _floats(result):  # A comparison or a search, which is exact.
                return op(*args, **kwargs)
        if name in _SUMS and name not in ("nansum", "prod") and operands:
            total = _floats(result)[0]
            if (error := _error_in_a_row(name, operands[0], args[1:], total)) is not None:
                total.add_(error, alpha=self._sign)
        # Fast versions of exp, tanh and their like are off by a few roundings.
        approximate = is_function and all(operand.element_size() > 2 for operand in operands)
        return self._settle(result, 2 if approximate else steps, everywhere)

    def _run_fused(self, op: Any, parts: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Only the movement is taken from the decomposition, so a fault in it cannot widen a limit."""

        def copies() -> Any:
            return _map(lambda arg: arg.clone() if _is_float(arg) else arg, args)

        still = parts(*copies(), **kwargs)
        with self:
            moved = parts(*copies(), **kwargs)
        result = op(*args, **kwargs)
        lists = (
            returned if isinstance(returned, (tuple, list)) else [returned]
            for returned in (result, still, moved)
        )
        for tensor, before, after in zip(*lists, strict=False):
            if _is_float(tensor) and _is_float(before) and tensor.shape == before.shape:
                tensor.add_((after - before).nan_to_num(0, 0, 0))
        return self._settle(result, 1, everywhere=False)

    def _run_distances(self, op: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """`cdist` takes the root of |a|^2 + |b|^2 - 2ab, so a distance of zero is the root of a rounding."""
        result = op(a, b)
        terms = a.square().sum(-1).unsqueeze(-1) + b.square().sum(-1).unsqueeze(-2)
        squares = result.square() + (self._move(terms.clone(), 2, everywhere=True) - terms)
        return result.copy_(torch.where(squares.isfinite(), squares.clamp(min=0).sqrt(), result))

    def _settle(self, result: Any, steps: float, everywhere: bool) -> Any:
        for tensor in _floats(result):
            if 0 not in tensor.stride():
                self._move(tensor, steps, everywhere)
        return result

    def _is_narrowed(self, tensor: torch.Tensor) -> bool:
        return self._narrowed and dtype_name(tensor.dtype) in NARROWED

    def _moved(self, tensor: torch.Tensor, steps: float) -> torch.Tensor:
        return self._move(tensor.clone(), steps, everywhere=False)

    def _move(self, tensor: torch.Tensor, steps: float, everywhere: bool) -> torch.Tensor:
        narrowed = self._is_narrowed(tensor)
        name = "float32" if narrowed else dtype_name(tensor.dtype)
        if self._float32_as and name in COMPUTED_IN_FLOAT32 and coarser(name, self._float32_as) != name:
            name, steps = str(self._float32_as), 1  # Sums are still accumulated in float32.
        size = self._sign * steps * PRECISIONS[name].step
        if tensor.is_conj() or tensor.is_neg():
            return tensor.copy_(self._move(tensor.clone(), steps, everywhere))
        real = _as_real(tensor)
        in_memory_order = real.permute(sorted(range(real.ndim), key=real.stride, reverse=True))
        flat = in_memory_order.contiguous().view(-1)
        for piece in flat.split(_PIECE):
            noise = self._noise(piece.numel())
            if not everywhere:
                noise = noise * _is_rounded(piece.float() if narrowed else piece)
            moved = torch.addcmul(piece, piece, noise, value=size).to(piece.dtype)
            piece.copy_(moved if math.isfinite(moved.sum()) else torch.where(moved.isfinite(), moved, piece))
        if not in_memory_order.is_contiguous():
            in_memory_order.copy_(flat.view(in_memory_order.shape))
        return tensor

    def _noise(self, count: int) -> torch.Tensor:
        """Uniform from -1 to 1. Drawing is slow, so a whole piece is a random window on one long draw."""
        if count < _PIECE:
            return self._draw(count)
        start = int(torch.randint(7 * _PIECE, (), generator=self._generator))
        return self._pool[start : start + count]

    @functools.cached_property
    def _pool(self) -> torch.Tensor:
        return self._draw(8 * _PIECE)

    def _draw(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.float32).uniform_(-1, 1, generator=self._generator)


class Rough(Perturbed):
    """Also makes the errors that do not shrink with an element, which a small slice beside large ones needs.

    Those are the error of an approximated function in its tail, what an algorithm such as an FFT leaves of
    the large elements in the small ones, and the coarse steps of float16 near zero.
    """

    def __init__(self, run: int, float32_as: str | None, narrowed: bool, strength: int) -> None:
        super().__init__(run, float32_as, narrowed)
        self._sign *= strength

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result, name = super().run(op, args, kwargs), _name_of(op)
        if name in _LOCAL or name.startswith("foreach") or _is_exact(op, args, kwargs):
            return result
        is_function = torch.Tag.pointwise in op.tags and "backward" not in name
        for tensor in _floats(result):
            scale = 1.0 if is_function else typical_and_scale(to_array(tensor))[1]
            is_double = _as_real(tensor).dtype is torch.float64 and not self._narrowed
            self._push(tensor, scale * PRECISIONS["float64" if is_double else "float32"].relative)
        return result

    def _move(self, tensor: torch.Tensor, steps: float, everywhere: bool) -> torch.Tensor:
        if tensor.is_complex():
            return super()._move(tensor, steps, everywhere)
        with _within_one(tensor):
            super()._move(tensor, steps, everywhere)
        if tensor.dtype is torch.float16 or self._float32_as == "float16":
            self._push(tensor, PRECISIONS["float16"].tiny * (tensor != 0))
        return tensor

    def _push(self, tensor: torch.Tensor, size: float | torch.Tensor) -> None:
        """Away from zero, so that a positive value stays in the domain of `log` and `sqrt`."""
        if 0 not in tensor.stride():
            with _within_one(real := _as_real(tensor)):
                real.add_((self._draw(real.numel()).view(real.shape) * size).copysign(real).to(real.dtype))


@contextlib.contextmanager
def _within_one(tensor: torch.Tensor) -> Iterator[None]:
    """Probabilities and cosines stay valid."""
    inside = tensor.abs() <= 1
    yield
    tensor.copy_(torch.where(inside, tensor.clamp(-1, 1), tensor))


class Rounded(EagerMode):
    """Rounds the operands and results of every operator to a narrower dtype, as the program does.

    Unlike noise, that makes close values equal: a variance collapses to zero, and a selection meets ties.
    """

    def __init__(self, dtypes: dict[torch.dtype, torch.dtype], underflows: bool) -> None:
        """`dtypes` says what each dtype is rounded to. Nothing overflows, as that is more than rounding."""
        super().__init__()
        self._dtypes, self._underflows = dtypes, underflows

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        if "batch_norm" in _name_of(op):  # Its statistics are written to, and keep their precision.
            args = (self._rounded(args[0]), *args[1:])
        elif not schema_of(op).is_mutable and "as_strided" not in _name_of(op):
            args = _map(self._rounded, args)
        result = op(*args, **kwargs)
        for tensor in _floats(result):
            if 0 not in tensor.stride():
                tensor.copy_(self._rounded(tensor))
        return result

    def _rounded(self, value: Any) -> Any:
        if not _is_float(value) or (narrow := self._dtypes.get(value.dtype)) is None:
            return value
        rounded = value.to(narrow).to(value.dtype)
        in_range = rounded.isfinite() & (self._underflows | (value.abs() >= torch.finfo(narrow).tiny))
        return value.clone().copy_(torch.where(in_range, rounded, value))
