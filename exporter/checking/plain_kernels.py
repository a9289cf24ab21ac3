"""Eager PyTorch on its own kernels, as a second oracle.

A vendor's kernel can be the one at fault: with AVX-512, oneDNN's float32 `gelu(inf)` is NaN, and PyTorch's
own kernel gives inf. A result that agrees with either kernel is right.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from .compare import Comparison, worst_verdict


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Switch off oneDNN and NNPACK. MKL and the vector width are fixed once the process has started."""
    # Importing PyTorch's operator database forbids assigning to the flags, but not these context managers.
    # None leaves a setting as it is.
    onednn = torch.backends.mkldnn.flags(
        enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None
    )
    with onednn, torch.backends.nnpack.flags(enabled=False):
        yield


def depends_on_kernels(compute: Callable[[], torch.Tensor]) -> bool:
    """Whether `compute` gives other values on the plain kernels. False if it cannot run on both."""
    try:
        default = compute()
        with plain_kernels():
            plain = compute()
        return not torch.allclose(default, plain, rtol=0, atol=0, equal_nan=True)
    except (RuntimeError, IndexError):
        return False


def better_of(default: Comparison, plain: Comparison) -> Comparison:
    """The comparison with the better verdict. On a tie, the one with eager as the user runs it."""
    return default if worst_verdict([default.verdict, plain.verdict]) == plain.verdict else plain
