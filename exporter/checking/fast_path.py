"""Under `no_grad`, eager's fused encoder skips padded positions. A program is the model as it is written."""

from __future__ import annotations

import contextlib
import warnings

import torch

from exporter.frontend import structure
from exporter.frontend.capture.module_state import ModuleState
from exporter.frontend.sandbox import sandbox

from .calls import Calls, Tensors

# Far above what the fused kernel's rounding changes, even in a half type.
_VISIBLE = 0.05


def fast_path_note(calls: Calls) -> str | None:
    modules = ModuleState(calls.model).modules.values()
    if not any(isinstance(module, torch.nn.TransformerEncoder) and not module.training for module in modules):
        return None
    for inputs in calls.inputs:
        with contextlib.suppress(RuntimeError):
            plain, fused = _results(calls, inputs, False), _results(calls, inputs, True)
            for name, one in plain.items():
                if one.shape != fused[name].shape or not one.allclose(fused[name], _VISIBLE, _VISIBLE, True):
                    return (
                        f"under torch.no_grad(), eager gives another {name}, since the fast path of "
                        "nn.TransformerEncoder skips padded positions; the program does not take that path"
                    )
    return None


def _results(calls: Calls, inputs: Tensors, is_fused: bool) -> Tensors:
    with (
        sandbox(calls.model) as copy,
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        calls.same_draws(0),
    ):
        torch.backends.mha.set_fastpath_enabled(is_fused)
        copies = {name: copy(tensor) for name, tensor in inputs.items()}
        args, kwargs = structure.unflatten_arguments(calls.manifest.arguments, copies)
        return structure.flatten(calls.model(*args, **kwargs), "output")[0]
