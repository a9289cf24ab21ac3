"""Finds the user's line and the module path of the operator that is being traced."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import sympy
import torch

from exporter._support.package import PACKAGE_FOLDER
from exporter.frontend import torch_private
from exporter.ir import Origin

_LIBRARIES = (
    PACKAGE_FOLDER,
    *(os.path.dirname(it.__file__) + os.sep for it in (torch, sympy)),
    "<frozen",
    "<eval_with_key",
)
_LAYERS = os.path.join(os.path.dirname(torch.__file__), "nn", "modules") + os.sep


@functools.cache
def is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and file != contextlib.__file__


def locate(frames: Iterable[tuple[FrameType, int]], module_paths: Mapping[int, str]) -> Origin:
    """The innermost line outside PyTorch, or else that of one of its layers. Frames come innermost first."""
    line = layer_line = module = None
    for frame, number in frames:
        code = frame.f_code
        if code is torch_private.MODULE_CALL_CODE:
            module = module if module is not None else module_paths.get(id(frame.f_locals["self"]))
        elif line is None and is_users_file(code.co_filename):
            line = code.co_filename, number
        elif layer_line is None and code.co_name == "forward" and code.co_filename.startswith(_LAYERS):
            layer_line = code.co_filename, number
        if line and module is not None:
            break
    file, number = line or layer_line or ("", 0)
    return Origin(file, number, module or "")


_GIVEN: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("given_origin", default=None)


_FULL_PRECISION = contextvars.ContextVar("full_precision", default=False)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def located_at(origin: Origin) -> contextlib.AbstractContextManager[None]:
    """For replaying a graph that knows its own source lines."""
    return _setting(_GIVEN, origin)


def in_full_precision() -> contextlib.AbstractContextManager[None]:
    """What is traced inside stays float32 at any precision."""
    return _setting(_FULL_PRECISION, True)


class OriginTracker:
    """Looks no further out than the frame that started the trace."""

    def __init__(self, outermost: FrameType, module_paths: Mapping[int, str]) -> None:
        self._outermost = id(outermost)
        self._module_paths = module_paths
        self._forward: dict[int, Origin] = {}

    def _frames(self) -> Iterator[tuple[FrameType, int]]:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and id(frame) != self._outermost:
            yield frame, frame.f_lineno if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER) else 0
            frame = frame.f_back

    def current(self) -> Origin:
        """A backward operator gets the place of the forward operator that it differentiates."""
        running = torch_private.running_autograd_number()
        if running is not None and (forward := self._forward.get(running)):
            origin = Origin(forward.file, forward.line, forward.module, backward=True)
        else:
            origin = _GIVEN.get() or locate(self._frames(), self._module_paths)
        self._forward.setdefault(torch_private.latest_autograd_number(), origin)
        return dataclasses.replace(origin, full_precision=True) if _FULL_PRECISION.get() else origin
