"""Stand-ins for operators whose own code fixes a dynamic size. With static sizes, that code still runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable
from exporter.frontend.raising import require

from .exact_zeros import exact_zeros_like

aten: Any = torch.ops.aten

ANY_SIZE_OPERATORS = OperatorTable[Callable[..., Any]]("kernel for dynamic sizes")
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_LEAST_ENVELOPE = 1e-11  # As in eager.


def _when_dynamic(op: Any) -> Callable[[Callable[..., Any]], None]:
    def register(stand_in: Callable[..., Any]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = (leaf for leaf in torch_private.pytree.tree_leaves(args) if isinstance(leaf, Tensor))
            sizes = (size for tensor in tensors for size in tensor.shape)
            if any(isinstance(size, torch.SymInt) for size in sizes):
                return stand_in(*args, **kwargs)
            return torch_private.call_autograd_kernel(op, *args, **kwargs)

        ANY_SIZE_OPERATORS.register([op], call)

    return register


@_when_dynamic(aten.kron.default)
def _kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.dim(), b.dim())
    left, right = ((1,) * (rank - operand.dim()) + operand.shape for operand in (a, b))
    outer = a.reshape([extent for size in left for extent in (size, 1)])
    inner = b.reshape([extent for size in right for extent in (1, size)])
    return (outer * inner).reshape([m * n for m, n in zip(left, right, strict=True)])


@_when_dynamic(aten.take_along_dim.default)
def _take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.flatten().gather(0, indices.flatten())
    if x.dim() != indices.dim():
        raise RuntimeError("take_along_dim needs as many axes in the indices as in the input")
    axis = range(x.dim())[dim]
    shape = torch.broadcast_shapes(
        *((*operand.shape[:axis], 1, *operand.shape[axis + 1 :]) for operand in (x, indices))
    )
    x, indices = (operand.expand(*shape[:axis], -1, *shape[axis + 1 :]) for operand in (x, indices))
    return x.gather(axis, indices % x.shape[axis])


@_when_dynamic(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.shape[:-1] != b.shape[:-1] or (a.shape[-1], b.shape[-1]) != weight.shape[1:]:
        raise RuntimeError(
            f"bilinear cannot take {list(a.shape)} and {list(b.shape)} with {list(weight.shape)}"
        )
    pairs = (a[..., :, None] * b[..., None, :]).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


@_when_dynamic(aten.max_pool1d.default)
def _max_pool1d(x: Tensor, *geometry: Any, **options: Any) -> Tensor:
    return aten.max_pool1d_with_indices.default(x, *geometry, **options)[0]


@_when_dynamic(aten.sgn.default)
def _sgn(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch_private.call_autograd_kernel(aten.sgn.default, x)
    result = x.sign()
    if result.grad_fn:  # The gradient is plain zeros, which an infinite slope further back would make NaN.
        result.grad_fn.register_hook(lambda slopes, _: tuple(map(exact_zeros_like, slopes)))
    return result


@_when_dynamic(aten.tensor_split.sections)
def _tensor_split(x: Tensor, sections: int, dim: int = 0) -> Sequence[Tensor]:
    least, extra = x.shape[dim] // sections, x.shape[dim] % sections
    starts = [part * least + torch.sym_min(part, extra) for part in range(sections + 1)]
    return [x.narrow(dim, starts[part], starts[part + 1] - starts[part]) for part in range(sections)]


@_when_dynamic(aten.pad_sequence.default)
def _pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    longest = functools.reduce(torch.sym_max, (sequence.shape[0] for sequence in sequences))
    order = {"right": 1, "left": -1}[padding_side]

    def padded(sequence: Tensor) -> Tensor:
        widths = [0, 0] * (sequence.dim() - 1) + [0, longest - sequence.shape[0]][::order]
        return torch.nn.functional.pad(sequence.to(sequences[0].dtype), widths, value=padding_value)

    return torch.stack([*map(padded, sequences)], int(not batch_first))


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From [batch, frames, width] to [batch, samples], with some zeros after the last frame's end."""
    parts = -(-frames.shape[-1] // hop)
    pieces = torch.nn.functional.pad(frames, (0, parts * hop - frames.shape[-1])).unflatten(-1, (parts, hop))
    shifted = (torch.nn.functional.pad(pieces[:, :, at], (0, 0, at, parts - 1 - at)) for at in range(parts))
    return functools.reduce(torch.add, shifted).flatten(1)


def _istft(
    input: Tensor, n_fft: int, hop_length: int | None = None, win_length: int | None = None,
    window: Tensor | None = None, center: bool = True, normalized: bool = False, onesided: bool | None = None,
    length: Any = None, return_complex: bool = False,
) -> Tensor:  # fmt: skip
    x, hop, width = input, hop_length or n_fft >> 2, win_length or n_fft
    if not any(isinstance(size, torch.SymInt) for size in (*x.shape, length)):
        return torch.istft(x, n_fft, hop, width, window, center, normalized, onesided, length, return_complex)
    onesided = x.shape[-2] != n_fft if onesided is None else onesided
    is_valid = (
        x.is_complex()
        and x.dim() in (2, 3)
        and 0 < hop <= width <= n_fft
        and not (onesided and return_complex)
    )
    if (
        not is_valid
        or x.shape[-2] != (n_fft // 2 + 1 if onesided else n_fft)
        or (window is not None and window.shape != (width,))
    ):
        raise RuntimeError("istft cannot take this spectrum with this window, hop and n_fft")
    window = torch.ones(width, dtype=x.dtype.to_real()) if window is None else window
    window = torch.nn.functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    spectra, norm = (x if x.dim() == 3 else x[None]).mT, "ortho" if normalized else "backward"
    frames = (
        torch.fft.ifft(spectra, norm=norm)
        if return_complex
        else torch.fft.irfft(spectra[..., : n_fft // 2 + 1], n_fft, norm=norm)
    )
    start, whole = n_fft // 2 * center, n_fft + hop * (frames.shape[1] - 1)
    length = whole - 2 * start if length is None else length

    def cut(summed: Tensor) -> Tensor:
        return torch.nn.functional.pad(summed[:, start:], (0, length - (summed.shape[1] - start)))

    envelope = cut(_overlap_add(window.square().expand(1, frames.shape[1], n_fft), hop))
    envelope = torch.where(torch.arange(length) < whole - start, envelope, 1)
    require(envelope.abs() >= _LEAST_ENVELOPE, "the windows of istft do not cover every sample")
    result = cut(_overlap_add(frames * window, hop)) / envelope
    return result if x.dim() == 3 else result[0]


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_plain = all(isinstance(bound, (int, float)) for bound in (start, end)) and "out" not in options
    if not (isinstance(steps, torch.SymInt) and is_plain and dtype.is_floating_point):
        return torch.linspace(start, end, steps, **options)
    places = torch.arange(steps, dtype=torch.float64)
    gaps = (torch.scalar_tensor(steps, dtype=torch.float64) - 1).clamp(min=1)
    values = start + places * (end - start) / gaps
    return values.to(dtype).requires_grad_(options.get("requires_grad", False))


def attention_at_any_size(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """PyTorch's choice of a kernel asks about sizes, which has no answer if they depend on data."""
    sizes = (size for tensor in (query, key, value) for size in tensor.shape)
    if not any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes):
        return _ATTENTION(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]


ANY_SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.linspace: _linspace,
    torch.istft: _istft,
    _ATTENTION: attention_at_any_size,
}
