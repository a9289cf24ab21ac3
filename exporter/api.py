"""The functions that export a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from exporter.compiler.stages import Stages, collector_paused
from exporter.errors import UsageError
from exporter.execution.program import Program, load
from exporter.frontend.capture import capture_forward, capture_gradients
from exporter.frontend.capture.training import StepSettings, ambient_autocast, capture_train_step
from exporter.frontend.tensors import dtype_name
from exporter.targets import get_target

__all__ = ["export", "export_gradients", "export_train_step", "load"]


def export(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "stablehlo",
    dynamic_shapes: Any = None,
    embed_weights: bool = False,
    keep: Collection[str] = (),
    expand: Collection[str] = (),
    precision: Any = None,
    keep_f32: Collection[str] = (),
) -> Program:
    """Export a module, a function of tensors, an FX GraphModule or an ExportedProgram.

    `dynamic_shapes` has torch.export's form, and a size may also be given as a plain name. `keep` and
    `expand` name the composites that are to stay whole, or never to. With `precision` "f16" or "bf16",
    float32 is computed in that type, except in the modules and operators that `keep_f32` names.
    """
    chosen = get_target(target)
    with collector_paused():
        captured = capture_forward(model, args, kwargs, dynamic_shapes)
        return Stages(
            captured,
            chosen,
            embed_weights=embed_weights,
            keep=keep,
            expand=expand,
            precision=precision,
            keep_f32=keep_f32,
        ).program


def export_gradients(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "stablehlo",
    dynamic_shapes: Any = None,
    embed_weights: bool = False,
    keep: Collection[str] = (),
    expand: Collection[str] = (),
    precision: Any = None,
    keep_f32: Collection[str] = (),
    loss_scale: float = 1.0,
    trust_exported_program: bool = False,
) -> Program:
    """Export the outputs together with the gradients of the trainable parameters and inputs."""
    _require_trust(model, trust_exported_program)
    chosen = get_target(target)
    with collector_paused():
        captured = capture_gradients(model, args, kwargs, dynamic_shapes, loss_scale)
        return Stages(
            captured,
            chosen,
            embed_weights=embed_weights,
            keep=keep,
            expand=expand,
            precision=precision,
            keep_f32=keep_f32,
        ).program


def export_train_step(
    model: Any,
    loss_fn: Callable[..., Any] | None,
    optimizer: torch.optim.Optimizer,
    args: Any,
    labels: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "stablehlo",
    dynamic_shapes: Any = None,
    embed_weights: bool = False,
    keep: Collection[str] = (),
    expand: Collection[str] = (),
    precision: Any = None,
    keep_f32: Collection[str] = (),
    gradients: bool = False,
    clip_grad_norm: float | None = None,
    clip_grad_value: float | None = None,
    autocast: torch.dtype | None = None,
    loss_scale: float = 1.0,
    trust_exported_program: bool = False,
) -> Program:
    """Export `loss_fn(model(*args, **kwargs), labels)`, its backward pass and the optimizer's update as one.

    With `loss_fn=None` the model returns its loss, or an object with `.loss`. `gradients` adds the (clipped)
    gradients to the results. `autocast` covers the model and the loss, and defaults to the one in force.
    """
    _require_trust(model, trust_exported_program)
    chosen = get_target(target)
    mixed = ambient_autocast() if autocast is None else dtype_name(autocast)
    settings = StepSettings(clip_grad_norm, clip_grad_value, mixed, gradients, loss_scale)
    with collector_paused():
        captured = capture_train_step(
            model, loss_fn, optimizer, args, labels, kwargs, dynamic_shapes, settings
        )
        return Stages(
            captured,
            chosen,
            embed_weights=embed_weights,
            keep=keep,
            expand=expand,
            precision=precision,
            keep_f32=keep_f32,
        ).program


def _require_trust(model: Any, trust_exported_program: bool) -> None:
    if isinstance(model, torch.export.ExportedProgram) and not trust_exported_program:
        raise UsageError(
            "an ExportedProgram has lost its custom backward functions and may have lost its weight tying, "
            "so its gradients can differ from the original model's; "
            "pass trust_exported_program=True if it had neither"
        )
