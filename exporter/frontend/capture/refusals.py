"""Turns the failures of a trace into errors that name the user's line."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from exporter.artifact.manifest import Role
from exporter.errors import ExportError, ModelError, Refusal, UnsupportedError, UsageError
from exporter.frontend import torch_private
from exporter.frontend.sandbox import sandbox
from exporter.ir import Inexpressible, Origin

from .captured import Captured
from .caught import Caught
from .origins import locate, quoted
from .rehearsal import OVERLAP, gist
from .session import Call, Session

ASSUME_ADVICE = (
    "With assume_example_path=True (--assume-example-path), the export follows the example inputs, "
    "and refuses each call that would go another way."
)


def refuse(what: str, reason: str, origin: Origin, advice: str, cause: Exception) -> NoReturn:
    place = f", at {quoted(origin)}" if origin.file else ""
    message = f"{reason}{place}\n{advice}".rstrip()
    raise UnsupportedError(message, [Refusal(what, reason, str(origin))]) from cause


def refuse_caught(caught: Caught, paths: Mapping[int, str]) -> NoReturn:
    origin, handler = locate(reversed(caught.frames), paths), locate(caught.frames[:1], {})
    note = (
        f"\nThe model catches this error{f' around {handler}' * bool(handler.file)}, "
        "and would be exported along a path that it does not take in eager PyTorch."
    )
    if isinstance(caught.error, ExportError):
        raise caught.error
    refuse_known(caught.error, origin, note)
    refuse_untraceable(caught.error, origin, note)


def refuse_known(error: Exception, origin: Origin, note: str = "") -> None:
    if isinstance(error, torch_private.DATA_DEPENDENT_ERRORS):
        what = str(getattr(error, "func", "Python control flow, or a Python number,"))
        advice = f"A tensor's values are not known at export time. {ASSUME_ADVICE}"
        refuse(what.split(",")[0], f"{what} depends on the data in a tensor", origin, advice + note, error)
    if isinstance(error, Inexpressible):
        refuse("capture", f"the model cannot be exported: {error}", origin, note.strip(), error)


def summary(error: Exception | None) -> str:
    return f"{type(error).__name__}: {str(error).strip() or 'no message'}"


def refuse_untraceable(error: Exception, origin: Origin, note: str = "") -> NoReturn:
    advice = (
        "The model runs in eager PyTorch, but not on fake tensors. "
        "A custom operator needs torch.library.register_fake."
    )
    reason = f"PyTorch cannot trace the model ({summary(error).splitlines()[0]})"
    refuse(str(getattr(error, "func", "capture")), reason, origin, advice + note, error)


def refuse_invalid_calls(session: Session, traced: bool) -> None:
    """The model itself is run only to confirm that a kernel objects to one of its calls."""
    objections = session.calls.rehearsal.objections()
    if not traced and _inputs_share_storage(session):  # Their stand-ins do not, so no rehearsal shows that.
        objections.add(OVERLAP)
    if objections and (error := eager_error(session.call)) and gist(error).startswith(tuple(objections)):
        raise ModelError(f"the model fails on the example inputs: {type(error).__name__}: {error}") from error


def _inputs_share_storage(session: Session) -> bool:
    tensors = [slot.value for slot in session.inputs.values() if slot.role is Role.INPUT]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    return len(set(map(id, storages))) < len(storages)


def eager_error(call: Call, whole: bool = False) -> Exception | None:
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


def refuse_fixed_sizes(captured: Captured) -> None:
    for axis in captured.sizes.fixed_axes():
        if not axis.may_be_fixed:
            enlarged = f" (tracing enlarges the example's {axis.given})" if axis.given != axis.example else ""
            raise UsageError(
                f"{axis.name} should be dynamic, but the model fixes it to {axis.symbol}{enlarged} at "
                f"{quoted(axis.fixed_at or Origin())}\n"
                "Make that line take any size (`range` and a list's index fix one), or leave it static."
            )
