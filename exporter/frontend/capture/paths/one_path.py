"""Traces one path of a model, for the explorer."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from exporter.artifact.trees import Tree
from exporter.frontend import torch_private
from exporter.frontend.capture.caught import REFUSALS
from exporter.frontend.snapshot import Snapshot
from exporter.frontend.source_files import is_model_code

from . import bytecode, continuation
from .decisions import Decisions, ReadsData
from .gradient_flow import noting_gradient_flow
from .program import Form, Kind
from .trace import Decision, Inputs, Tracker, asks

if TYPE_CHECKING:
    from exporter.frontend.capture.session import Session

_LONGEST_MESSAGE = 200
_COUNTER_DTYPES = {
    int: torch.int64,
    torch.SymInt: torch.int64,
    float: torch.float64,
    torch.SymFloat: torch.float64,
}


class _Returned(BaseException):
    """Ends the trace with the model's result, before any backward pass."""


class OnePath(Decisions):
    """Gives the script's answers, then repeats the last until the model ends or a decision comes again.

    With `counts_in_graph`, the Python numbers that a `while` loop changes become values of the graph.
    """

    def __init__(
        self,
        script: tuple[bool, ...],
        inputs: Inputs,
        before: Snapshot,
        has_gradients: bool,
        counts_in_graph: bool,
    ) -> None:
        super().__init__()
        self._script, self._inputs, self._before = script, inputs, before
        self._has_gradients, self._counts_in_graph = has_gradients, counts_in_graph
        self._answers: dict[Hashable, bool] = {}
        self._deciding: list[FrameType] = []

    @contextlib.contextmanager
    def answering(self, session: Session) -> Iterator[None]:
        self._tracker = Tracker(session, self._inputs)
        self.trace = self._tracker.trace
        session.recorder.watcher.turns = self.turns
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().answering(session))
            if self._has_gradients:
                stack.enter_context(noting_gradient_flow(session, self.trace))
            session.fake_mode.shape_env.on_assumption = self._on_assumption
            stack.callback(
                lambda: self.trace.guards.extend(guard.expr for guard in session.fake_mode.shape_env.guards)
            )
            yield

    def run(self, forward: Callable[[], Any]) -> Any:
        raise _Returned(super().run(forward))

    def trace_body(self, body: Callable[[], Tree]) -> Tree:
        try:
            body()
        except _Returned as returned:
            if not self.has_stopped:
                self._tracker.note_reached(returned.args[0])
                return self._session.add_results(returned.args[0])[1]
        except ReadsData:
            pass
        except Exception as error:
            if not self.has_stopped:
                self.trace.error = self._message_of(error)
        self._tracker.catch_up()
        self.has_stopped = True
        raise ReadsData

    def finish(self, results: Tree) -> None:
        self._tracker.finish(results)

    def _message_of(self, error: Exception) -> str:
        """Raises the error again unless it is the model's own, and not a failure of tracing."""
        places = [(each.tb_frame, each.tb_lasti) for each in _entries(error.__traceback__)]
        frame, offset = places[-1]
        is_own = is_model_code(frame.f_code.co_filename) or frame in self._deciding
        last = self.trace.decisions[-2:]
        is_missing = isinstance(error, LookupError) and bool(last) and last[-1].is_case
        is_later_case = len(last) == 2 and last[0].is_case and not last[0].answer
        # Keys may be numbered from 1, so only a later one that is missing ends the cases.
        self.trace.is_index_error = is_missing and (isinstance(error, IndexError) or is_later_case)
        is_raised = is_own and bytecode.operation_at(frame.f_code, offset) == "RAISE_VARARGS"
        if self._deciding and not isinstance(error, REFUSALS) and (is_raised or is_missing):
            text = str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
            return text or (
                "an assertion fails"
                if type(error) is AssertionError
                else traceback.format_exception_only(error)[-1].strip()
            )
        # The model was making its error's message, from values that a trace does not have.
        if any(
            frame in self._deciding and bytecode.is_bound_to_raise(frame.f_code, at) for frame, at in places
        ):
            return "the model raises an error"
        raise error

    def answer(self, flag: Tensor, is_case: bool) -> bool:
        if self.has_stopped:
            raise ReadsData
        self._deciding = frames = self.frames()
        counters = self._counters(frames, flag) if self._counts_in_graph else []
        predicate, earlier = self._tracker.reference(self._session.node_of(flag)), self.trace.decisions
        # Among a trace's effects, the predicate shows whether a later call asks the same.
        self._session.recorder.record(asks, [torch_private.from_functional(flag)], {}, None, "asks")
        self._tracker.catch_up()
        position = self._tracker.add(Form(Kind.DECISION, origin=self._session.origins.current()), predicate)
        for frame, name, value in counters:
            _assign(frame, name, value.item())
        may_repeat = any(map(self.turns.may_repeat, frames))
        state: Any = continuation.describe(frames, self.turns, self._before)
        if is_case or not may_repeat:  # What brings the same decision round again is then out of sight.
            run = reversed(earlier) if is_case else ()
            cases = next(
                (count for count, each in enumerate(run) if each.answer or not each.is_case), len(earlier)
            )
            repeats = 0 if may_repeat else sum(each.continuation[:2] == state for each in earlier)  # type: ignore[index]
            state = (*state, cases if is_case else 0, repeats)
        known = self._answers.get(self._tracker.identity(predicate))
        answer: bool | None
        if len(earlier) < len(self._script):
            answer = self._script[len(earlier)]
        elif any(each.continuation == state for each in earlier) or self._has_run_long(may_repeat):
            answer = None
        else:
            answer = known if known is not None else is_case or bool(earlier and earlier[-1].answer)
        earlier.append(Decision(position, state, answer, known, is_case, may_repeat))
        if answer is None:
            return super().answer(flag, is_case)
        self._answers[self._tracker.identity(predicate)] = answer
        return answer

    def _has_run_long(self, may_repeat: bool) -> bool:
        """A `while` loop need never end on the answers that a trace makes up."""
        return may_repeat and sum(each.may_repeat for each in self.trace.decisions[len(self._script) :]) > 8

    def _counters(self, frames: list[FrameType], flag: Tensor) -> list[tuple[FrameType, str, Tensor]]:
        """Adding a zero that comes from the flag keeps each number from being worked out at export time."""
        return [
            (frame, name, torch.scalar_tensor(value, dtype=dtype) + (flag & False))
            for frame in frames
            for name in bytecode.counters(frame.f_code, frame.f_lasti)
            if (dtype := _COUNTER_DTYPES.get(type(value := frame.f_locals.get(name))))
        ]

    def _known_number(self, fake: Tensor) -> Any:
        """What is a constant on this path may be another on a path that shares the rest of the trace."""
        number = super()._known_number(fake)
        if number is not None and self.trace.decisions:
            self._session.recorder.require_number(
                fake, number, "a number is not what it was on the traced path"
            )
        return number

    def _on_assumption(self, expr: Any) -> None:
        session = self._session
        if session.recorder.is_at_top and any(map(torch_private.depends_on_data, expr.free_symbols)):
            condition = torch_private.number_of(session.fake_mode.shape_env, expr, bool)
            assertion = torch.ops.aten._assert_scalar.default
            session.recorder.record(assertion, [condition, "a torch._check fails"], {}, None, "check")


def _entries(entry: Any) -> Iterator[Any]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _assign(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # Until then, `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
