"""What is traced for a forward export and for gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter._support.nesting import DEEPEST, is_too_deep
from exporter._support.progress import announce
from exporter.artifact.manifest import Role
from exporter.errors import UsageError
from exporter.frontend import structure

from .captured import Captured
from .exported_program import dynamic_shapes_of
from .origins import in_full_precision
from .recurrent import expecting_no_gradients
from .session import Call, Session
from .tracing import capture


def make_call(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, assume_example_path: bool
) -> Call:
    """Accepts the forms that the public functions do."""
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = tuple(args) if type(args) in (tuple, list) else (args,)
    if isinstance(model, torch.export.ExportedProgram):
        program, model = model, model.module()
        if dynamic_shapes is None:
            dynamic_shapes = dynamic_shapes_of(
                program, list(structure.flatten_arguments(model, args, kwargs)[0])
            )
    if isinstance(model, type) or not callable(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"the model must be a module or a function, not {found}")
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    if is_too_deep(dynamic_shapes):
        raise UsageError(f"dynamic_shapes is nested more than {DEEPEST} deep, or contains itself")
    return Call(model, args, dict(kwargs or {}), dynamic_shapes, assume_example_path=assume_example_path)


def capture_forward(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    assume_example_path: bool = False,
) -> Captured:
    announce("tracing the model")
    return trace_forward(make_call(model, args, kwargs, dynamic_shapes, assume_example_path))


def trace_forward(call: Call) -> Captured:
    grad_enabled = torch.is_grad_enabled()

    def body(session: Session) -> structure.Tree:
        with torch.set_grad_enabled(grad_enabled), expecting_no_gradients():
            return session.add_results(session.decisions.run(session.run_model))[1]

    return capture("forward", call, body)


def capture_gradients(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    loss_scale: float = 1.0,
    *,
    assume_example_path: bool = False,
) -> Captured:
    announce("tracing the model and its gradients")
    call = make_call(model, args, kwargs, dynamic_shapes, assume_example_path)
    call.run_in_eager = functools.partial(_eager_gradients, call)
    return capture("gradients", call, functools.partial(_gradients, checked_scale(loss_scale)))


def _eager_gradients(call: Call) -> None:
    with torch.enable_grad():
        results, _ = structure.flatten(call.model(*call.args, **call.kwargs), "output")
    flowing = [result for result in results.values() if result.requires_grad]
    torch.autograd.backward(flowing, [torch.ones_like(result) for result in flowing])


def differentiate(
    outputs: list[Tensor], leaves: list[Tensor], cotangents: list[Tensor]
) -> Sequence[Tensor | None]:
    """The gradient of each leaf, or None where nothing flows. Part of the graph may be the user's own."""
    if not (outputs and leaves):
        return [None] * len(leaves)
    try:
        return torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, retain_graph=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    # Reentrant activation checkpointing works only with a whole backward pass.
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(outputs, cotangents, retain_graph=True)
    return [leaf.grad for leaf in leaves]


def checked_scale(loss_scale: float) -> float:
    if not isinstance(loss_scale, (int, float)) or not 0 < loss_scale < math.inf:
        raise UsageError(f"the loss scale must be a positive number, not {loss_scale!r}")
    return loss_scale


def rescaled(tensor: Tensor, factor: float) -> Tensor:
    with in_full_precision():
        return tensor if factor == 1 else tensor * factor


def _gradients(loss_scale: float, session: Session) -> structure.Tree:
    trainable = [name for name, slot in session.inputs.items() if slot.role is Role.PARAMETER]
    trainable += [name for name, slot in session.inputs.items() if slot.role is Role.INPUT]
    trainable = [name for name in trainable if session.traced[name].requires_grad]
    with torch.enable_grad():
        results, tree = session.add_results(session.decisions.run(session.run_model))
    flowing, cotangents = [], []
    for name, result in results.items():
        if isinstance(result, torch.Tensor) and (result.is_floating_point() or result.is_complex()):
            cotangent = session.add_input(f"cotangent.{name}", Role.COTANGENT, result, of=name)
            if result.requires_grad:
                flowing.append(result)
                cotangents.append(rescaled(cotangent, loss_scale))
    leaves = [session.traced[name] for name in trainable]
    for name, leaf, gradient in zip(
        trainable, leaves, differentiate(flowing, leaves, cotangents), strict=True
    ):
        gradient = torch.zeros_like(leaf) if gradient is None else rescaled(gradient, 1 / loss_scale)
        session.add_output(f"grad.{name}", Role.GRADIENT, gradient, of=name)
    if any(
        slot.role is Role.CONSTANT and isinstance(slot.value, torch.nn.Parameter)
        for slot in session.inputs.values()
    ):
        session.notices.append("parameters that are not in model.named_parameters() get no gradient")
    return tree
