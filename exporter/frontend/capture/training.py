"""What is traced for a training step: forward, loss, backward and the optimizer's update."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exporter._support.progress import announce
from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.frontend import structure, torch_private
from exporter.frontend.tensors import dtype_name
from exporter.ir import Inexpressible

from .accumulation import Accumulator, initial_state
from .captured import Captured
from .devices import accelerator_of, without_autocast
from .modes import checked_scale, make_call, rescaled
from .optimizer import TracedOptimizer, parameter_names
from .origins import in_full_precision
from .session import Session
from .tracing import capture

LOSS_NAME = "loss"


@dataclass(frozen=True)
class StepSettings:
    """A step's settings besides the model, the loss and the optimizer. The manifest records them."""

    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    autocast: str | None = None  # The name of a dtype.
    gradients: bool = False
    loss_scale: float = 1.0
    accumulate: int = 1  # How many calls' gradients one update takes.

    def __post_init__(self) -> None:
        checked_scale(self.loss_scale)
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise UsageError(f"accumulate must be a whole number of 1 or more, not {self.accumulate!r}")
        for name in ("clip_grad_norm", "clip_grad_value"):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, (int, float)) and 0 < limit < float("inf")):
                raise UsageError(f"{name} must be a positive number, not {limit!r}")
        if self.autocast not in (None, "bfloat16", "float16"):
            raise UsageError(f"autocast takes torch.bfloat16 or torch.float16, not {self.autocast}")


def ambient_autocast() -> str | None:
    kinds = (kind for kind in ("cuda", "xpu", "mps", "cpu") if torch.is_autocast_enabled(kind))
    return next((dtype_name(torch.get_autocast_dtype(kind)) for kind in kinds), None)


def compute_gradients(
    run_model: Callable[[], Any],
    loss_fn: Callable[..., Any] | None,
    labels: Any,
    parameters: Sequence[Tensor],
    settings: StepSettings,
    run: Callable[[Callable[[], Any]], Any] = operator.call,
    accumulator: Accumulator | None = None,
) -> tuple[Tensor, Any]:
    """All of a step but the update, for traced and for real tensors. Gives the loss and the predictions."""

    def forward() -> tuple[Any, Any]:
        predictions = run_model()
        loss = _own_loss(predictions) if loss_fn is None else loss_fn(predictions, labels)
        return loss, None if predictions is loss else predictions

    accelerator = accelerator_of(parameters)
    with torch.enable_grad(), without_autocast(accelerator):
        dtype = settings.autocast and getattr(torch, settings.autocast)
        with (
            torch.autocast(accelerator or "cpu", dtype, cache_enabled=False)
            if dtype
            else contextlib.nullcontext()
        ):
            loss, predictions = run(forward)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{dtype_name(loss.dtype)}{list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            hint = "without a loss_fn, the model must return its loss or an object with .loss"
            raise UsageError(
                f"the loss must be a tensor of one float, not {found:.80}" + f"; {hint}" * (not loss_fn)
            )
        if loss.requires_grad:
            with in_full_precision():
                seed = torch.full_like(loss, settings.loss_scale)
            loss.backward(seed)
    if all(parameter.grad is None for parameter in parameters):
        raise UsageError("no parameter of the optimizer gets a gradient; was it made for this model?")
    with in_full_precision():
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                # Autograd's ZeroTensors, as from `sgn`, cannot be clipped in place.
                (gradient,) = torch_private.with_real_zeros([gradient])
                parameter.grad = rescaled(gradient, 1 / settings.loss_scale)
        if accumulator:
            accumulator.add_gradients()
        if settings.clip_grad_value is not None:
            torch.nn.utils.clip_grad_value_(parameters, settings.clip_grad_value, foreach=False)
        if settings.clip_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, settings.clip_grad_norm, foreach=False)
    return loss, predictions


def _own_loss(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)


def _traced_accumulator(
    session: Session, settings: StepSettings, parameters: Mapping[Tensor, Tensor]
) -> Accumulator | None:
    def state(name: str, parameter: Tensor | None) -> Tensor:
        with torch_private.outside_the_trace():
            zeros = initial_state(None if parameter is None else reals[parameter])
        return session.add_input(name, Role.STATE, zeros)

    reals = {traced: real for real, traced in parameters.items()}
    names = {traced: str(session.name_of(real)) for real, traced in parameters.items()}
    return Accumulator(settings.accumulate, names, state) if settings.accumulate > 1 else None


def capture_train_step(
    model: Any,
    loss_fn: Callable[..., Any] | None,
    optimizer: torch.optim.Optimizer,
    args: Any,
    labels: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    settings: StepSettings = StepSettings(),
    *,
    assume_example_path: bool = False,
) -> Captured:
    announce("tracing the training step")
    names = parameter_names(model, optimizer)
    if loss_fn is None and labels is not None:
        raise UsageError(
            "with loss_fn=None there are no labels; pass them to the model as one of its arguments"
        )
    if loss_fn is not None and not callable(loss_fn):
        raise UsageError(
            f"loss_fn must be a function of the output and the labels, not {type(loss_fn).__name__}"
        )
    call = make_call(model, args, kwargs, dynamic_shapes, assume_example_path)
    call.labels, call.loss_fn, call.optimizer = () if loss_fn is None else (labels,), loss_fn, optimizer

    def eager_step() -> None:
        compute_gradients(
            lambda: call.model(*call.args, **call.kwargs), loss_fn, labels, list(names), settings
        )
        optimizer.step()

    call.run_in_eager = eager_step

    def body(session: Session) -> structure.Tree:
        traced = TracedOptimizer(session, optimizer, names)
        parameters = list(traced.parameters.values())
        accumulator = _traced_accumulator(session, settings, traced.parameters)
        loss, predictions = compute_gradients(
            session.run_model,
            loss_fn,
            session.labels,
            parameters,
            settings,
            session.decisions.run,
            accumulator,
        )
        results = {
            LOSS_NAME: session.add_results(loss, LOSS_NAME)[1],
            "output": session.add_results(predictions)[1],
        }
        for real, parameter in traced.parameters.items() if settings.gradients else ():
            if parameter.grad is not None:
                name = session.name_of(real)
                session.add_output(f"grad.{name}", Role.GRADIENT, parameter.grad, of=name)
        with without_autocast(session.accelerator), in_full_precision():
            traced.step()
            for name, is_used in session.decisions.is_used.items():
                if accumulator:
                    raise Inexpressible(f"gradients cannot accumulate, since only some paths use {name}")
                traced.keep_only_if(is_used, name)
            if accumulator:
                traced.keep_only_if(accumulator.is_last)
                session.rebound |= accumulator.updates
        return {"kind": "dict", "items": list(results.items())}

    captured = capture("train_step", call, body)
    captured.training = {"optimizer": type(optimizer).__name__, **dataclasses.asdict(settings)}
    return captured
