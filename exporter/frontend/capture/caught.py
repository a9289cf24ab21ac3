"""Finds the failures of tracing that the model's own exception handlers catch.

A model that catches one goes on along a path that it would not take in eager PyTorch.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from exporter._support.package import PACKAGE_FOLDER
from exporter.errors import ExportError
from exporter.frontend import torch_private
from exporter.frontend.source_files import is_model_code
from exporter.ir import Inexpressible

from .paths.continuation import Turns
from .recorder import Recorder

Tracer = Callable[[FrameType, str, Any], Any]

REFUSALS = (Inexpressible, ExportError, *torch_private.DATA_DEPENDENT_ERRORS)
_STAND_IN_NAMES = re.compile(r"Sym(Int|Float|Bool|Node)|FakeTensor|FunctionalTensor|Watched")
# A log record that cannot be formatted changes nothing that the model computes.
_LOGGING = os.path.dirname(logging.__file__) + os.sep
_HANDLER_LINES = 8
# From Python 3.12, each change of the trace function instruments all running code anew.
_CAN_PAUSE = sys.version_info < (3, 12)


@dataclass
class Caught:
    error: Exception
    frames: list[tuple[FrameType, int]]  # Outermost first, from the frame that the error has come to.
    lines: list[int] = field(default_factory=list)  # The next lines of that frame, which show the handler.

    @property
    def is_refusal(self) -> bool:
        """Whether eager PyTorch cannot have raised the error."""
        return isinstance(self.error, REFUSALS)

    @property
    def course(self) -> Hashable:
        """The same in two runs that failed at one line of the model, and recovered in the same way."""
        places = [(frame.f_code, line) for frame, line in self.frames]
        return (*(place for place in places if is_model_code(place[0].co_filename)), *self.lines)

    def may_come_from_tracing(self) -> bool:
        """Asking eager costs a run of the model, so errors that are plainly Python's own are left out."""
        if any(isinstance(part, str) and _STAND_IN_NAMES.search(part) for part in self.error.args):
            return True
        is_probe = (
            isinstance(self.error, AttributeError) and self.frames[-1][0].f_code.co_name == "__getattr__"
        )
        if is_probe or isinstance(self.error, (ImportError, StopIteration)):
            return False
        return isinstance(self.error, (RuntimeError, BufferError)) or any(
            str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "exporter")
            for frame, _ in self.frames[-2:]
        )


def _is_importing(frame: FrameType | None) -> bool:
    """Whether an import inside the trace is running. Its probes do not come again in an eager run."""
    while frame is not None and not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _can_catch(code: CodeType) -> bool:
    file = code.co_filename
    if file == contextlib.__file__:
        return code.co_qualname.startswith("ContextDecorator")
    return is_model_code(file) and not file.startswith(_LOGGING)


class CatchWatcher:
    """Sees each exception that comes to a frame of the model's code, through `sys.settrace`.

    A debugger's or a coverage tool's trace function still gets all of its events.
    """

    def __init__(self) -> None:
        self._arrivals: dict[int, Caught] = {}
        self._outer: Any = None
        self._tracer: Tracer = self._on_call
        self.turns: Turns | None = None  # Python has one trace function, which this shares.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._outer = sys.gettrace()
        sys.settrace(self._tracer)
        try:
            yield
        finally:
            if sys.gettrace() is self._tracer:  # Otherwise the model has started a debugger.
                sys.settrace(self._outer)

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Any trace function slows Python down, so code that cannot lead to the model runs without."""
        if not _CAN_PAUSE or sys.gettrace() is not self._tracer:
            return function(*args)
        sys.settrace(self._outer)
        try:
            return function(*args)
        finally:
            sys.settrace(self._tracer)

    def caught(self) -> list[Caught]:
        """The errors that got no further than the model's code."""
        return [caught for caught in self._arrivals.values() if not _went_on(caught.error)]

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        theirs = None
        if self._outer is not None:
            theirs = self._outer(frame, event, argument)
            sys.settrace(self._tracer)  # coverage.py installs itself again whenever it is called.
        can_catch = frame.f_code.co_exceptiontable and _can_catch(frame.f_code)
        turns = self.turns if self.turns and self.turns.watches(frame.f_code) else None
        if not (can_catch or turns):
            return theirs
        latest: list[Caught] = []

        def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
            if theirs is not None:
                theirs(frame, event, argument)
            if turns and event == "line":
                turns.on_line(frame)
            if (
                can_catch
                and event == "exception"
                and isinstance(argument[1], Exception)
                and argument[2] is not None
            ):
                latest[:] = [Caught(argument[1], list(traceback.walk_tb(argument[2])))]
                if latest[0].is_refusal or not _is_importing(frame):
                    self._arrivals[id(argument[1])] = latest[0]
            elif event == "line" and latest and len(latest[0].lines) < _HANDLER_LINES:
                latest[0].lines.append(frame.f_lineno)
            return on_event

        return on_event


def _went_on(error: Exception) -> bool:
    """A traceback starts at the last frame that its error came to."""
    return error.__traceback__ is not None and not _can_catch(error.__traceback__.tb_frame.f_code)


class UnwatchedRecorder(Recorder):
    """Most of a trace's time goes to the fake tensors below the recorder."""

    watcher: CatchWatcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watcher.unwatched(super().__torch_dispatch__, func, types, args, kwargs)
