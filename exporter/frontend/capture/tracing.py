"""Runs a trace, and turns its failures into errors that name the user's line."""

from __future__ import annotations

import functools
import linecache
import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch

from exporter.artifact.manifest import Role
from exporter.errors import ExportError, ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend import torch_private
from exporter.frontend.sandbox import sandbox
from exporter.frontend.structure import Tree
from exporter.ir import Inexpressible, Origin

from . import python_state
from .captured import Captured
from .origins import locate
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
    captured, changes = _trace(kind, call, body, pinned or {}, [])
    if changes:
        names = ", ".join(place.name for place, _ in changes[:3])
        second, _ = _trace(kind, call, body, pinned or {}, changes)
        if python_state.listing(second.graph) != python_state.listing(captured.graph):
            raise UnsupportedError(
                f"the model keeps state in Python ({names}), so its second call differs from its first.\n"
                "Keep that state in a buffer (register_buffer), or pass it in and return it."
            )
        captured.notices.append(f"the model sets Python attributes ({names}); the exported program does not")
    if pinned is None:
        _refuse_fixed_sizes(captured)
    if isinstance(call.model, torch.nn.Module) and call.model.training and kind != "train_step":
        captured.notices.append(
            "the model is in training mode and is exported in that mode; call .eval() first for inference"
        )
    captured.pinned = functools.partial(capture, kind, call, body)
    return captured


def _trace(
    kind: str, call: Call, body: Body, pinned: Mapping[str, int], changes: python_state.Changes
) -> tuple[Captured, python_state.Changes]:
    loggers = {logger: logger.disabled for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    paths: Mapping[int, str] = {}
    session = None
    try:
        for logger in loggers:
            logger.disabled = True
        with torch.inference_mode(False):
            session = Session(call, pinned, sys._getframe())
            paths = session.state.paths
            with python_state.host_randomness_kept(session.notices), session.tracing():
                python_state.apply_changes(session, changes)
                results = body(session)
                session.add_updates()
                changes = python_state.python_changes(session)
        if not pinned:
            _refuse_invalid_calls(session, traced=True)
        return session.finish(kind, results), changes
    except ExportError:
        raise
    except Exception as error:
        if session and not pinned:
            _refuse_invalid_calls(session, traced=False)
        _explain(error, call, locate(reversed(list(traceback.walk_tb(error.__traceback__))), paths))
    finally:
        for logger, disabled in loggers.items():
            logger.disabled = disabled


def _quoted(origin: Origin) -> str:
    text = linecache.getline(origin.path, origin.line).strip()
    return f"{origin}\n    {text}" if text else str(origin)


def _refuse(what: str, reason: str, origin: Origin, advice: str, cause: Exception) -> NoReturn:
    place = f", at {_quoted(origin)}" if origin.file else ""
    message = f"{reason}{place}\n{advice}".rstrip()
    raise UnsupportedError(message, [Refusal(what, reason, str(origin))]) from cause


def _explain(error: Exception, call: Call, origin: Origin) -> NoReturn:
    if isinstance(error, torch_private.DATA_DEPENDENT_ERRORS):
        what = str(getattr(error, "func", "Python control flow, or a Python number,"))
        advice = "A tensor's values are not known at export time. Use torch.where, torch.cond or a mask."
        _refuse(what.split(",")[0], f"{what} depends on the data in a tensor", origin, advice, error)
    if isinstance(error, Inexpressible):
        _refuse("capture", f"the model cannot be exported: {error}", origin, "", error)
    summary = f"{type(error).__name__}: {str(error).strip() or 'no message'}"
    if _eager_error(call):
        raise ModelError(f"the model fails on the example inputs: {summary}") from error
    what = str(getattr(error, "func", "capture"))
    advice = (
        "The model runs in eager PyTorch, but not on fake tensors. "
        "A custom operator needs torch.library.register_fake."
    )
    _refuse(what, f"PyTorch cannot trace the model ({summary.splitlines()[0]})", origin, advice, error)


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


def _eager_error(call: Call) -> Exception | None:
    """Tells the user's own mistake from a limit of tracing. The run works on copies."""
    try:
        with sandbox(call.model, call.args, call.kwargs, call.loss_fn, call.labels):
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
                f"{_quoted(axis.fixed_at or Origin())}\n"
                "Make that line take any size (len, int and range fix a size), or leave the axis static."
            )
