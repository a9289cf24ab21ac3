"""The aten operators that raise an error on some values, and how traced code states a check of its own."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# These give no result, and exist only to raise.
ASSERTIONS = frozenset(
    {
        aten._assert_async.default,
        aten._assert_async.msg,
        aten._assert_scalar.default,
        aten._linalg_check_errors.default,
    }
)
# `cholesky` is gone from torch 2.14.
_ON_ANY_DTYPE = frozenset(getattr(aten, name) for name in (
    "embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only", "gather", "take", "put",
    "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy", "index_fill",
    "index_reduce", "masked_scatter", "max_unpool2d", "max_unpool3d", "repeat_interleave", "nll_loss_forward",
    "nll_loss2d_forward", "binary_cross_entropy", "_ctc_loss", "segment_reduce", "histc", "histogram",
    "_histogramdd_bin_edges", "cholesky", "cholesky_inverse", "_linalg_svd", "_linalg_eigh",
    "linalg_lu_solve", "lu_unpack", "linalg_ldl_solve", "fake_quantize_per_channel_affine_cachemask",
) if hasattr(aten, name))  # fmt: skip
_ON_INTEGERS = frozenset({aten.div, aten.floor_divide, aten.remainder, aten.fmod, aten.pow})
_ON_DATA_DEPENDENT_SIZES = frozenset(getattr(aten, name) for name in (
    "max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "nanmedian", "mode", "kthvalue",
    "topk", "select", "linalg_vector_norm",
))  # fmt: skip


def require(condition: Tensor | bool, message: str) -> None:
    """Raises in eager unless every element is true. In a trace, a tensor becomes a run-time check."""
    if isinstance(condition, Tensor):
        torch._assert_async(condition.all(), message)
    else:
        torch._check(condition, lambda: message)


def require_indices(indices: Tensor, size: int) -> None:
    """`require` for a range from 0 to below `size`, as an unused read, whose check can often be proved."""
    torch.zeros(size, dtype=torch.bool).index_select(0, indices.reshape(-1))


def raising_nodes(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that must be lowered even if nothing uses their results."""
    return [node for node in nodes if node.op == "call_function" and _may_raise(node)]


def _may_raise(node: fx.Node) -> bool:
    if node.target in ASSERTIONS:
        return True
    if (operator := getattr(node.target, "overloadpacket", None)) is None:  # A branch, a loop or a getitem.
        return any(raising_nodes(getattr(argument, "nodes", ())) for argument in node.args)
    if node.meta["origin"].backward:  # The forward operator has checked the same operands.
        return False
    if operator in (aten.index, aten.index_put):
        indices = (index.meta["val"] for index in node.args[1] if index is not None)
        return any(index.dtype not in (torch.bool, torch.uint8) for index in indices)
    if operator in _ON_INTEGERS:
        return not (node.meta["val"].is_floating_point() or node.meta["val"].is_complex())
    if operator in _ON_DATA_DEPENDENT_SIZES:
        numbers = (*node.args[0].meta["val"].shape, *node.args[1:])
        return any(isinstance(number, torch.SymInt) and number.node.hint is None for number in numbers)
    return operator in _ON_ANY_DTYPE or bool(node.kwargs.get("check_errors") or node.kwargs.get("sorter"))
