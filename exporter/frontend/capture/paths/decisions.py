"""Answers the questions that a model's Python asks about a tensor's data, in one trace."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor

from exporter._support.attributes import replaced
from exporter.artifact.trees import Tree
from exporter.frontend import torch_private
from exporter.frontend.capture.origins import LAYERS_FOLDER
from exporter.frontend.capture.scripted import call_method
from exporter.frontend.raising import require
from exporter.frontend.source_files import is_model_code
from exporter.ir import Inexpressible

from .bytecode import Span
from .chosen_places import StartsAgain, chosen_places, mask_length
from .continuation import Turns, is_followed
from .ranges import TURNS, data_rows, loop_over_data
from .text_keys import spells_a_key

if TYPE_CHECKING:
    from exporter.frontend.capture.session import Session

_OTHER_PATH = "the model takes another path than on the example inputs, which assume_example_path rules out"


class ReadsData(BaseException):
    """Ends a trace at a decision that it has no answer for. The model's own handlers let it pass."""


class Decisions:
    """Those of a first trace, which ends at the first decision that depends on the call."""

    def __init__(self) -> None:
        self.turns = Turns()
        self.has_stopped = False
        self.branches: list[str] = []
        # For each parameter that only some paths use, whether this call's path does.
        self.is_used: dict[str, Tensor] = {}
        self._count = 0
        self._loops_over_places: set[tuple[FrameType, Span]] = set()
        self._entry: FrameType | None = None  # The frame that runs the model, while it does.

    @contextlib.contextmanager
    def answering(self, session: Session) -> Iterator[None]:
        self._session = session
        shape_env = session.fake_mode.shape_env
        shape_env.on_unknown, shape_env.on_guard = self._on_unknown, self._on_guard
        session.recorder.known_number = self._known_number
        token = TURNS.set(self.turns)
        as_bool, as_index, as_rows = Tensor.__bool__, Tensor.__index__, Tensor.__iter__

        def __bool__(tensor: Tensor) -> bool:
            is_ours = (
                torch_private.is_functional(tensor) and TURNS.get(None) is self.turns and self._may_decide
            )
            return self._is_true(tensor) if is_ours and tensor.numel() == 1 else as_bool(tensor)

        def __index__(tensor: Tensor) -> int:
            is_whole = torch_private.is_functional(tensor) and not (
                tensor.is_floating_point() or tensor.is_complex()
            )
            return tensor.long().item().__index__() if is_whole else as_index(tensor)

        def __iter__(tensor: Tensor) -> Iterator[Tensor]:
            rows = self._rows(tensor, sys._getframe(1)) if torch_private.is_functional(tensor) else None
            return rows or as_rows(tensor)

        as_text = torch.SymInt.__repr__

        def __format__(number: Any, spec: str = "") -> str:
            frames = self.frames() if TURNS.get(None) is self.turns and self._entry else []
            own = [frame for frame in frames if is_model_code(frame.f_code.co_filename)]
            return format(self._value_of(number), spec) if own and spells_a_key(own[0]) else as_text(number)

        try:
            with (
                replaced(torch.SymInt, "__repr__", __format__),
                replaced(torch.SymInt, "__format__", __format__),
                replaced(torch.SymFloat, "__repr__", __format__),
                replaced(torch.SymFloat, "__format__", __format__),
                replaced(Tensor, "__iter__", __iter__),
                replaced(Tensor, "__bool__", __bool__),
                replaced(Tensor, "__index__", __index__),
            ):
                yield
        finally:
            TURNS.reset(token)
            shape_env.on_unknown = shape_env.on_guard = shape_env.on_assumption = None

    def run(self, forward: Callable[[], Any]) -> Any:
        """The part of the call that may branch: the model, and its loss."""
        self._entry = sys._getframe()
        try:
            return forward()
        finally:
            self._entry = None

    def trace_body(self, body: Callable[[], Tree]) -> Tree:
        return body()

    def finish(self, results: Tree) -> None:
        """The session has all its outputs."""

    def answer(self, flag: Tensor, is_case: bool) -> bool:
        self.has_stopped = True
        raise ReadsData

    @property
    def _may_decide(self) -> bool:
        return self._entry is not None and self._session.recorder.is_at_top

    def frames(self) -> list[FrameType]:
        """Those of the model's call, innermost first."""
        frames = itertools.takewhile(lambda frame: frame is not self._entry, _callers(sys._getframe(1)))
        return [frame for frame in frames if is_followed(frame.f_code)]

    def _is_true(self, tensor: Tensor) -> bool:
        flag = (tensor if tensor.dtype is torch.bool else tensor != 0).reshape(())
        # In a loop that data ends, a count that starts from a constant is not a constant.
        may_vary = self._count and any(map(self.turns.may_repeat, self.frames()))
        constant = None if may_vary else self._known_number(torch_private.from_functional(flag))
        return self._decide(flag) if constant is None else bool(constant)

    def _decide(self, flag: Tensor, is_case: bool = False) -> bool:
        self._count += 1
        return self.answer(flag, is_case)

    def _known_number(self, fake: Tensor) -> Any:
        return self._session.reads.constant(self._session.recorder.node_of(fake))

    def _on_guard(self, node: Any) -> None:
        asker, _ = _asker()
        is_branch = node.pytype is bool and is_model_code(asker.f_code.co_filename)
        if not self._wants_stand_ins(asker) and is_branch:
            self._session.sizes.note_branch(self._session.origins.current())

    def _wants_stand_ins(self, asker: FrameType) -> bool:
        """Between a line of the model and its question, there may be the frames of torch's modes."""
        frames = (frame for frame in _callers(asker) if _may_get_stand_ins(frame.f_code.co_filename))
        return (frame := next(frames, None)) is not None and self._session.call.symbolic_calls.ask(frame)

    def _on_unknown(self, node: Any) -> sympy.Basic | None:
        """The value of a data-dependent number, or None to let PyTorch raise its error."""
        asker, method = _asker()
        if self._wants_stand_ins(asker):
            return None
        number = torch_private.wrap_node(node)
        is_asked = method == "__bool__" or asker.f_code is call_method.__code__
        if self._may_decide and is_asked and node.pytype is bool:
            return sympy.sympify(self._decide(torch.scalar_tensor(number, dtype=torch.bool)))
        if not self._session.recorder.is_at_top:
            return None
        if (value := self.fixed_value(number)) is not None:
            torch_private.assume(torch_private.equals(number, value))
            return value
        if self._may_decide and method == "__index__" and is_followed(asker.f_code):
            return sympy.Integer(self._case_of(number))
        return None

    def _rows(self, tensor: Tensor, frame: FrameType) -> Iterator[Tensor] | None:
        if (loop := loop_over_data(tensor, frame)) is None:
            return None
        if (length := mask_length(self._session.node_of(tensor))) is not None:
            if (frame.f_code, loop) in self._session.call.unrolled_loops:
                return chosen_places(tensor, length, self.turns, frame, loop)
            self._loops_over_places.add((frame, loop))
        return data_rows(tensor, frame, loop)

    def _case_of(self, number: torch.SymInt) -> int:
        around = {
            (frame.f_code, loop) for frame, loop in self._loops_over_places if loop.holds(frame.f_lasti)
        }
        if around:
            self._session.call.unrolled_loops |= around
            raise StartsAgain
        index = torch.scalar_tensor(number, dtype=torch.int64)
        return next(case for case in itertools.count() if self._decide(index == case, True))

    def _value_of(self, number: Any) -> float:
        if isinstance(number, torch.SymFloat):
            return float(number)
        try:
            return int(number)
        except torch_private.DATA_DEPENDENT_ERRORS:
            if not self._may_decide:
                raise
        return self._case_of(number)

    def fixed_value(self, number: Any) -> sympy.Basic | None:
        return self._session.reads.number(number.node.expr)


class Scripted(Decisions):
    """For a model with one path, apart from those that raise. A message makes its answer a check."""

    def __init__(self, answers: list[tuple[bool, str | None]]) -> None:
        super().__init__()
        self._answers = iter(answers)

    def answer(self, flag: Tensor, is_case: bool) -> bool:
        if (planned := next(self._answers, None)) is None:
            raise Inexpressible("the model reads data that it did not read in an earlier call")
        answer, message = planned
        if message is not None:
            require(flag if answer else ~flag, message)
        return answer


class FollowingExample(Decisions):
    """Takes the example's path, and has every call check that it takes the same."""

    @property
    def _may_decide(self) -> bool:
        return self._session.recorder.is_at_top

    def answer(self, flag: Tensor, is_case: bool) -> bool:
        value = self._session.reads.examples.value(self._session.node_of(flag))
        with torch_private.outside_the_trace():
            answer = bool(value)
        require(flag if answer else ~flag, _OTHER_PATH)
        return answer

    def fixed_value(self, number: Any) -> sympy.Basic | None:
        value = self._session.reads.examples.number(number.node.expr)
        if value.free_symbols:
            return None
        require(torch.scalar_tensor(torch_private.equals(number, value), dtype=torch.bool), _OTHER_PATH)
        return value


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _may_get_stand_ins(file: str) -> bool:
    return is_model_code(file) or file.startswith((LAYERS_FOLDER, os.path.dirname(torch.optim.__file__)))


def _asker() -> tuple[FrameType, str]:
    """The frame that wants a symbolic number's value, and the method that it has called for that."""
    method = ""
    for frame in _callers(sys._getframe(1)):
        if frame.f_code.co_filename not in (__file__, *torch_private.SYMBOLIC_NUMBER_FILES):
            return frame, method
        method = frame.f_code.co_name
    raise AssertionError("a trace has no caller")
