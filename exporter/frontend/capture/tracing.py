"""Runs a trace, and turns its failures into errors that name the user's line."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch

from exporter.artifact.manifest import Role
from exporter.errors import ExportError, ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend import torch_private
from exporter.frontend.sandbox import sandbox
from exporter.frontend.structure import Tree
from exporter.ir import Inexpressible, Origin

from . import later_calls
from .captured import Captured
from .caught import CatchWatcher, Caught
from .digests import Digests
from .later_calls import Outcome
from .origins import locate, quoted
from .python_state import Start, state_before
from .rehearsal import OVERLAP, gist
from .session import Call, Session

# Runs the model in a session, adds the outputs, and returns the tree of the result.
Body = Callable[[Session], Tree]

# PyTorch logs a traceback to these loggers for errors that it also raises.
_NOISY_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)


def capture(kind: str, call: Call, body: Body, pinned: Mapping[str, int] | None = None) -> Captured:
    with state_before(call) as state:
        tracer = _Tracer(kind, call, body, pinned or {})
        captured, outcome = tracer.trace(Start(state))
        if outcome is not None:
            captured.notices += later_calls.follow(outcome, tracer.trace_later_call)
    if pinned is None:
        _refuse_fixed_sizes(captured)
    if isinstance(call.model, torch.nn.Module) and call.model.training and kind != "train_step":
        captured.notices.append(
            "the model is in training mode and is exported in that mode; call .eval() first for inference"
        )
    captured.pinned = functools.partial(capture, kind, call, body)
    return captured


@dataclass
class _Tracer:
    kind: str
    call: Call
    body: Body
    pinned: Mapping[str, int]

    def trace_later_call(self, start: Start) -> Outcome:
        _, outcome = self.trace(start)
        assert outcome is not None
        return outcome

    def trace(self, start: Start) -> tuple[Captured, Outcome | None]:
        """There is no outcome for a first call that leaves the Python state as it was."""
        watcher = CatchWatcher()
        paths: Mapping[int, str] = {}
        session, is_first = None, start.state is start.state.first
        try:
            with _quiet_loggers(), torch.inference_mode(False):
                session = Session(self.call, self.pinned, sys._getframe(), watcher)
                paths = session.state.paths
                try:
                    results, outcome = self._run(session, start, watcher)
                finally:
                    start.state.first.snapshot.restore()
            if is_first and not self.pinned:
                _refuse_invalid_calls(session, traced=True)
            captured = session.finish(self.kind, results)
        except (Exception, SystemExit) as error:
            for caught in watcher.caught():
                if caught.is_refusal:  # The model has put an error of its own in the refusal's place.
                    _refuse_caught(caught, paths)
            if isinstance(error, (ExportError, SystemExit)):
                raise
            if session and is_first and not self.pinned:
                _refuse_invalid_calls(session, traced=False)
            origin = locate(reversed(list(traceback.walk_tb(error.__traceback__))), paths)
            _refuse_known(error, origin)
            if is_first and _eager_error(self.call):
                raise ModelError(f"the model fails on the example inputs: {_summary(error)}") from error
            _refuse_untraceable(error, origin)
        for caught in watcher.caught():
            if caught.is_refusal or (
                caught.may_come_from_tracing() and caught.course not in self._caught_in_eager
            ):
                _refuse_caught(caught, paths)
        return captured, outcome

    def _run(self, session: Session, start: Start, watcher: CatchWatcher) -> tuple[Tree, Outcome | None]:
        before, first = start.state, start.state.first
        with session.tracing(), start.applied(session):
            if start.watched:
                before = before.now(session, Digests(session, start.given))
            session.substitute_tensors()
            with watcher.watching():
                results = self.body(session)
            session.add_updates()
            session.release_tensors()
            first.refuse_shared_arrays(session)
            if before is first and not first.snapshot.is_changed():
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
            _eager_error(self.call, whole=True)
        return {caught.course for caught in watcher.caught()}


@contextlib.contextmanager
def _quiet_loggers() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            undo.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield


def _refuse(what: str, reason: str, origin: Origin, advice: str, cause: Exception) -> NoReturn:
    place = f", at {quoted(origin)}" if origin.file else ""
    message = f"{reason}{place}\n{advice}".rstrip()
    raise UnsupportedError(message, [Refusal(what, reason, str(origin))]) from cause


def _refuse_caught(caught: Caught, paths: Mapping[int, str]) -> NoReturn:
    origin, handler = locate(reversed(caught.frames), paths), locate(caught.frames[:1], {})
    note = (
        f"\nThe model catches this error{f' around {handler}' * bool(handler.file)}, "
        "and would be exported along a path that it does not take in eager PyTorch."
    )
    if isinstance(caught.error, ExportError):
        raise caught.error
    _refuse_known(caught.error, origin, note)
    _refuse_untraceable(caught.error, origin, note)


def _refuse_known(error: Exception, origin: Origin, note: str = "") -> None:
    if isinstance(error, torch_private.DATA_DEPENDENT_ERRORS):
        what = str(getattr(error, "func", "Python control flow, or a Python number,"))
        advice = "A tensor's values are not known at export time. Use torch.where, torch.cond or a mask."
        _refuse(what.split(",")[0], f"{what} depends on the data in a tensor", origin, advice + note, error)
    if isinstance(error, Inexpressible):
        _refuse("capture", f"the model cannot be exported: {error}", origin, note.strip(), error)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip() or 'no message'}"


def _refuse_untraceable(error: Exception, origin: Origin, note: str = "") -> NoReturn:
    advice = (
        "The model runs in eager PyTorch, but not on fake tensors. "
        "A custom operator needs torch.library.register_fake."
    )
    reason = f"PyTorch cannot trace the model ({_summary(error).splitlines()[0]})"
    _refuse(str(getattr(error, "func", "capture")), reason, origin, advice + note, error)


def _refuse_invalid_calls(session: Session, traced: bool) -> None:
    """The model itself is run only to confirm that a kernel objects to one of its calls."""
    objections = session.calls.rehearsal.objections()
    if not traced and _inputs_share_storage(session):  # Their stand-ins do not, so no rehearsal shows that.
        objections.add(OVERLAP)
    if objections and (error := _eager_error(session.call)) and gist(error).startswith(tuple(objections)):
        raise ModelError(f"the model fails on the example inputs: {type(error).__name__}: {error}") from error


def _inputs_share_storage(session: Session) -> bool:
    tensors = [slot.value for slot in session.inputs.values() if slot.role is Role.INPUT]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    return len(set(map(id, storages))) < len(storages)


def _eager_error(call: Call, whole: bool = False) -> Exception | None:
    """Tells the user's own mistake from a limit of tracing. The run works on copies.

    With `whole`, the run includes the backward pass and the optimizer's step, if the export has them.
    """
    try:
        with sandbox(call.model, call.args, call.kwargs, call.loss_fn, call.labels, call.optimizer):
            if whole and call.run_in_eager is not None:
                call.run_in_eager()
            else:
                result = call.model(*call.args, **call.kwargs)
                if call.loss_fn is not None:
                    call.loss_fn(result, *call.labels)
    except Exception as error:
        return error
    return None


def _refuse_fixed_sizes(captured: Captured) -> None:
    for axis in captured.sizes.fixed_axes():
        if not axis.may_be_fixed:
            enlarged = f" (tracing enlarges the example's {axis.given})" if axis.given != axis.example else ""
            raise UsageError(
                f"{axis.name} should be dynamic, but the model fixes it to {axis.symbol}{enlarged} at "
                f"{quoted(axis.fixed_at or Origin())}\n"
                "Make that line take any size (len, int and range fix a size), or leave the axis static."
            )
