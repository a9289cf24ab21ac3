"""Runs the traces of one export: the first, and those of other paths, sizes and later calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch

from exporter.artifact.manifest import INPUT_ROLES
from exporter.errors import ExportError, ModelError, UnsupportedError, UsageError
from exporter.frontend.methods import module_of
from exporter.frontend.structure import Tree, unique_name
from exporter.ir import Inexpressible, Origin

from . import later_calls
from .captured import Captured
from .caught import CatchWatcher
from .devices import has_autograd
from .digests import Digests
from .dynamic_sizes import Sizes
from .grown_tables import is_only_a_cache
from .later_calls import Outcome
from .origins import locate
from .paths.chosen_places import StartsAgain
from .paths.decisions import Decisions, FollowingExample, ReadsData
from .paths.exploring import Unjoinable
from .paths.one_path import OnePath
from .paths.planning import plan
from .python_state import Start, State, state_before
from .refusals import (
    ASSUME_ADVICE,
    eager_error,
    refuse,
    refuse_caught,
    refuse_fixed_sizes,
    refuse_invalid_calls,
    refuse_known,
    refuse_untraceable,
    summary,
)
from .session import Call, Session
from .size_paths import other_paths, try_empty_sizes

# Runs the model in a session, adds the outputs, and returns the tree of the result.
Body = Callable[[Session], Tree]

# PyTorch logs a traceback to these loggers for errors that it also raises.
_NOISY_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)


def capture(kind: str, call: Call, body: Body) -> Captured:
    traces: dict[str, Captured | ExportError] = {}

    def at_sizes(sizes: Sizes) -> Captured:
        if repr(sizes) not in traces:
            try:
                traces[repr(sizes)] = _capture_at(kind, call, body, sizes)
            except ExportError as error:
                traces[repr(sizes)] = error
        if isinstance(found := traces[repr(sizes)], ExportError):
            raise found
        return found

    captured = _capture_at(kind, call, body, Sizes())
    captured.at_sizes = at_sizes
    try_empty_sizes(captured)
    captured.paths = other_paths(captured) if captured.sizes.axes else []
    if all(path is captured or path.sizes.pinned for path in captured.paths):
        refuse_fixed_sizes(captured)
    for path in captured.paths:
        _share_inputs(captured, path)
    if (module := module_of(call.model)) is not None and module.training and kind != "train_step":
        captured.notices.append(
            "the model is in training mode and is exported in that mode; call .eval() first for inference"
        )
    return captured


def _capture_at(kind: str, call: Call, body: Body, sizes: Sizes) -> Captured:
    while True:
        changing = len(call.changing_weights)
        try:
            with call.symbolic_calls.installed(), state_before(call) as state:
                captured = _Tracer(kind, call, body, sizes, state).capture()
        except StartsAgain:
            continue
        except (ExportError, ReadsData) as error:
            if call.symbolic_calls.are_wanted or len(call.changing_weights) > changing:
                continue
            if not (isinstance(error, UnsupportedError) and call.reads_weights) or call.fixes_weights:
                raise
            with contextlib.suppress(ExportError):  # Some models keep their strides and paddings in buffers.
                return _capture_at(kind, dataclasses.replace(call, fixes_weights=True), body, sizes)
            raise
        if not call.symbolic_calls.are_wanted:
            return captured


def _share_inputs(captured: Captured, path: Captured) -> None:
    """Gives `captured` the constants that only the other path uses."""
    known = {slot.identity for slot in captured.inputs}
    for slot in path.inputs:
        if slot.identity not in known:
            name = unique_name(slot.name, {each.name for each in (*captured.inputs, *captured.outputs)})
            captured.inputs.append(dataclasses.replace(slot, name=name))
    captured.inputs.sort(key=lambda slot: INPUT_ROLES.index(slot.role))
    captured.own_float64.lines.update(path.own_float64.lines)
    captured.read_weights |= path.read_weights
    captured.changes_python |= path.changes_python


@dataclass
class _Tracer:
    kind: str
    call: Call
    body: Body
    sizes: Sizes
    state: State

    def capture(self) -> Captured:
        try:
            return self._capture_with(FollowingExample if self.call.assume_example_path else Decisions)
        except ReadsData:
            if self.call.symbolic_calls.are_wanted:
                raise
        try:
            decisions, notices = plan(self.trace, self.state, self.kind)
        except Unjoinable as error:
            refuse("Python control flow", str(error), error.origin, ASSUME_ADVICE, error)
        except Inexpressible as error:
            refuse_known(error, Origin())
            raise
        if decisions is None:
            raise ModelError(f"the model fails on the example inputs: {summary(eager_error(self.call))}")
        captured = self._capture_with(decisions)
        captured.notices += notices
        return captured

    def _capture_with(self, decisions: Callable[[], Decisions]) -> Captured:
        captured, outcome = self.trace(Start(self.state), decisions())
        captured.changes_python = outcome is not None
        if outcome is not None and not self.call.symbolic_calls.are_wanted:
            captured.notices += later_calls.follow(
                outcome,
                lambda start: self._later_call(start, decisions()),
                lambda: is_only_a_cache(self.call, captured),
            )
        return captured

    def _later_call(self, start: Start, decisions: Decisions) -> Outcome:
        try:
            _, outcome = self.trace(start, decisions)
        except ReadsData as error:
            raise UnsupportedError("it reads a tensor's data") from error
        assert outcome is not None
        return outcome

    def trace(self, start: Start, decisions: Decisions) -> tuple[Captured, Outcome | None]:
        """There is no outcome for a first call that leaves the Python state as it was."""
        watcher = CatchWatcher()
        paths: Mapping[int, str] = {}
        session, is_first = None, start.state is start.state.first
        is_example = is_first and self.sizes == Sizes() and not isinstance(decisions, OnePath)
        try:
            with _quiet_loggers(), torch.inference_mode(False):
                session = Session(self.call, self.sizes, decisions, sys._getframe(), watcher)
                paths = session.state.paths
                if self.kind != "forward" and not has_autograd(torch.device(session.recorder.device)):
                    raise UsageError(
                        "the gradients of a model on CUDA can be exported only where there is a GPU"
                    )
                try:
                    results, outcome = self._run(session, start, watcher)
                finally:
                    start.state.first.snapshot.restore()
            if is_example:
                refuse_invalid_calls(session, traced=True)
            captured = session.finish(self.kind, results)
        except (Exception, SystemExit) as error:
            if isinstance(error, TypeError) and "Sym" in str(error):  # A function of C has refused a number.
                self.call.symbolic_calls.ask_where(error)
            if decisions.has_stopped or self.call.symbolic_calls.are_wanted:
                raise ReadsData from error
            for caught in watcher.caught():
                if caught.is_refusal:  # The model has put an error of its own in the refusal's place.
                    refuse_caught(caught, paths)
            if isinstance(error, (ExportError, SystemExit)):
                raise
            if session and is_example:
                refuse_invalid_calls(session, traced=False)
            origin = locate(reversed(list(traceback.walk_tb(error.__traceback__))), paths)
            refuse_known(error, origin)
            if is_first and not self.sizes.examples and eager_error(self.call):
                raise ModelError(f"the model fails on the example inputs: {summary(error)}") from error
            if isinstance(decisions, OnePath) and decisions.trace.decisions:
                reason = f"a path that depends on data cannot be traced ({summary(error).splitlines()[0]})"
                refuse("Python control flow", reason, origin, ASSUME_ADVICE, error)
            refuse_untraceable(error, origin)
        for caught in watcher.caught():
            if caught.is_refusal or (
                caught.may_come_from_tracing() and caught.course not in self._caught_in_eager
            ):
                refuse_caught(caught, paths)
        return captured, outcome

    def _run(self, session: Session, start: Start, watcher: CatchWatcher) -> tuple[Tree, Outcome | None]:
        before, first, decisions = start.state, start.state.first, session.decisions
        with session.tracing(), start.applied(session):
            if start.watched:
                before = before.now(session, Digests(session, start.given))
            session.substitute_tensors()
            with watcher.watching():
                results = decisions.trace_body(lambda: self.body(session))
            if decisions.has_stopped:  # The model has caught even that.
                raise ReadsData
            session.add_updates()
            decisions.finish(results)
            session.release_tensors()
            first.refuse_shared_arrays(session)
            if before is first and not start.is_described and not first.snapshot.is_changed():
                return results, None
            session.copy_constants()
            digests = Digests(session, start.given)
            effects = digests.effects() | {"results": repr(results)}
            guards = {str(guard.expr) for guard in session.fake_mode.shape_env.guards}
            return results, Outcome(effects, guards, digests.origins(), before, first.now(session, digests))

    @functools.cached_property
    def _caught_in_eager(self) -> set[Hashable]:
        watcher = CatchWatcher()
        with watcher.watching():
            eager_error(self.call, whole=True)
        return {caught.course for caught in watcher.caught()}


@contextlib.contextmanager
def _quiet_loggers() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            undo.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield
