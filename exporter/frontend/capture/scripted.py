"""Runs the methods of scripted modules in TorchScript's interpreter, whose operators a trace then records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from exporter._support.attributes import replaced
from exporter.frontend import torch_private

_CALL = torch.ScriptMethod.__call__


def call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
    # During an export, PyTorch would call the Python that the method was compiled from, and pass it `self` twice.
    with torch_private.as_if_not_exporting():
        return _CALL(method, *args, **kwargs)


@contextlib.contextmanager
def tracing_scripts() -> Iterator[None]:
    """The optimising executor would fuse operators, by what it has seen of real tensors."""
    with torch.jit.optimized_execution(False), replaced(torch.ScriptMethod, "__call__", call_method):
        yield
