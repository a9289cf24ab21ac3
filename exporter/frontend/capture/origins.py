"""Finds the user's line and the module path of the operator that is being traced."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from exporter._support.package import PACKAGE_FOLDER
from exporter.frontend import torch_private
from exporter.frontend.source_files import is_model_code, portable_name
from exporter.ir import Origin

LAYERS_FOLDER = os.path.join(os.path.dirname(torch.__file__), "nn", "modules") + os.sep


def locate(frames: Iterable[tuple[FrameType, int]], module_paths: Mapping[int, str]) -> Origin:
    """The innermost line outside PyTorch, or else in a torch.nn layer. Frames come innermost first."""
    line = layer_line = module = None
    for frame, number in frames:
        code = frame.f_code
        if code is torch_private.MODULE_CALL_CODE:
            module = module if module is not None else module_paths.get(id(frame.f_locals["self"]))
        elif line is None and is_model_code(code.co_filename):
            line = frame, number
        elif layer_line is None and code.co_name == "forward" and code.co_filename.startswith(LAYERS_FOLDER):
            layer_line = frame, number
        if line and module is not None:
            break
    if (found := line or layer_line) is None:
        return Origin(module=module or "")
    frame, number = found
    path = frame.f_code.co_filename
    file = portable_name(path, str(frame.f_globals.get("__name__")))
    return Origin(file, number, module or "", path=path)


def quoted(origin: Origin) -> str:
    """The place, and below it the text of its line."""
    text = linecache.getline(origin.path, origin.line).strip()
    return f"{origin}\n    {text}" if text else str(origin)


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
    """Operators traced inside stay float32 at any precision."""
    return _setting(_FULL_PRECISION, True)


class OriginTracker:
    """Gives the origin of the current operator, from the frames inside the one that began the trace."""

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
            origin = Origin(forward.file, forward.line, forward.module, backward=True, path=forward.path)
        else:
            origin = _GIVEN.get() or locate(self._frames(), self._module_paths)
        self._forward.setdefault(torch_private.latest_autograd_number(), origin)
        return dataclasses.replace(origin, full_precision=True) if _FULL_PRECISION.get() else origin
