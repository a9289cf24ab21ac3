"""Stand-ins for operators whose own code fixes a dynamic size. With static sizes, that code still runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.frontend import torch_private
from exporter.frontend.operator_table import OperatorTable

from .exact_zeros import exact_zeros_like

aten: Any = torch.ops.aten

ANY_SIZE_OPERATORS = OperatorTable[Callable[..., Any]]("kernel for dynamic sizes")


def _when_dynamic(op: Any) -> Callable[[Callable[..., Any]], None]:
    def register(stand_in: Callable[..., Any]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            sizes = (size for arg in args if isinstance(arg, Tensor) for size in arg.shape)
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


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_plain = all(isinstance(bound, (int, float)) for bound in (start, end)) and "out" not in options
    if not (isinstance(steps, torch.SymInt) and is_plain and dtype.is_floating_point):
        return torch.linspace(start, end, steps, **options)
    places = torch.arange(steps, dtype=torch.float64)
    gaps = (torch.scalar_tensor(steps, dtype=torch.float64) - 1).clamp(min=1)
    values = start + places * (end - start) / gaps
    return values.to(dtype).requires_grad_(options.get("requires_grad", False))


ANY_SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {torch.linspace: _linspace}
